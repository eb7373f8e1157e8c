/* Starts a thread for each file call, with the user's file system ids, and collects its result. */
#include "worker.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "common/scope.h"
#include "entries.h"
#include "files.h"
#include "identity.h"
#include "notifications.h"
#include "op.h"
#include "paths.h"
#include "trees.h"

#define STACK_SIZE (512 << 10)

struct worker {
    struct op op;
    struct job job;
    job_function *run;
    char *user, *path;
    pthread_t thread;
    enum failure failure;
    int error;
};

static int finished[2]; /* a pipe of pointers to the workers that have finished */

static int start_thread(pthread_t *thread, void *(*run)(void *), void *argument)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_SIZE);
    int error = pthread_create(thread, &attributes, run, argument);
    pthread_attr_destroy(&attributes);
    return -error;
}

int worker_start_detached(void *(*run)(void *), void *argument)
{
    pthread_t thread;
    PASS(start_thread(&thread, run, argument));
    return -pthread_detach(thread);
}

/*
 * Run the job on its full path. The daemon makes every path absolute, except one that starts at the
 * user's home, with "~".
 */
static int run_job(struct worker *worker, const char *home)
{
    if (worker->path[0] != '~')
        return worker->run(&worker->job);
    char path[PATH_MAX];
    int length = (int)strlen(home);
    while (length > 1 && home[length - 1] == '/')
        length--;
    if (snprintf(path, sizeof path, "%.*s%s", length, home, worker->path + 1) >= PATH_MAX)
        return -ENAMETOOLONG;
    worker->job.path = path;
    int status = worker->run(&worker->job);
    worker->job.path = worker->path;
    return status;
}

static void *work(void *argument)
{
    struct worker *worker = argument;
    struct identity identity;
    int status;
    if ((status = identity_find(&identity, worker->user)) < 0)
        worker->failure = FAILURE_USER;
    else if ((status = identity_assume_for_files(&identity)) < 0)
        worker->failure = FAILURE_PLATFORM;
    else if ((status = run_job(worker, identity.home)) < 0)
        worker->failure = worker->job.special_file ? FAILURE_SPECIAL_FILE : FAILURE_FILE;
    worker->error = -status;
    write_all(finished[1], &worker, sizeof worker);
    return NULL;
}

static void finish(struct worker *worker)
{
    close_fd(&worker->job.input);
    close_fd(&worker->job.output);
    close_fd(&worker->job.error_path);
    free(worker->user);
    free(worker->path);
    op_fail(&worker->op, worker->failure, worker->error);
}

static void on_finished(struct watch *watch)
{
    struct worker *worker;
    if (read(watch->fd, &worker, sizeof worker) == sizeof worker) {
        pthread_join(worker->thread, NULL);
        finish(worker);
    }
}

int worker_init(void)
{
    static struct watch watch = {.ready = on_finished};
    TRY(pipe2(finished, O_CLOEXEC));
    watch.fd = finished[0];
    return watch_set(&watch, EPOLLIN);
}

/*
 * Cancel the job. Its thread finds its pipes closed, and the flag tells it that this is not the
 * input's true end.
 */
static void kill_worker(struct op *op)
{
    OWNER(op, struct worker, op)->job.cancelled = true;
    op->result.ending = ENDED_BY_KILL;
    input_close(&op->input);
    watch_close(&op->streams[0].output.pipe);
}

/* Make a pair of sockets, which moves bytes faster than a pipe, and return the far end. */
static int open_pair(int *near)
{
    int ends[2];
    TRY(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
    *near = ends[0];
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
    for (size_t i = 0; i < COUNT(ends); i++)
        setsockopt(ends[i], SOL_SOCKET, SO_SNDBUF, &(int){AETHER_MAX_CHUNK / 4}, sizeof(int));
    return ends[1];
}

static int begin(struct worker *worker)
{
    struct job *job = &worker->job;
    struct op *op = &worker->op;
    int near = -1;
    PASS(job->input = open_pair(&op->input.pipe.fd));
    PASS(job->output = open_pair(&near));
    struct output_limits all = {.tail = 3 * AETHER_MAX_CHUNK, .lossless = true};
    op->streams[0].output.batched = true;
    PASS(output_open(&op->streams[0].output, near, all));
    PASS(job->error_path = op_open_output(op, 1, (struct output_limits){.head = PATH_MAX}));
    return start_thread(&worker->thread, work, worker);
}

bool worker_start(const uint8_t id[AETHER_ID_SIZE], struct fields *fields)
{
    static const struct op_kind kind = {.kill = kill_worker};
    static job_function *const actions[] = {
        [FILE_READ] = file_read,     [FILE_WRITE] = file_write, [FILE_STAT] = entry_stat,
        [FILE_LIST] = entry_list,    [FILE_REMOVE] = entry_remove, [FILE_PACK] = tree_pack,
        [FILE_UNPACK] = tree_unpack,
    };

    uint32_t flags = take_u32(fields);
    uint32_t action = take_u32(fields);
    uint64_t argument = take_u64(fields);
    uint64_t max_entries = take_u64(fields);
    const char *user = take_text(fields);
    const char *path = take_text(fields);
    struct bytes input = take_bytes(fields);
    if (fields->bad || action >= COUNT(actions) || !actions[action])
        return false;

    struct worker *worker = op_new(id, &kind, sizeof *worker);
    worker->run = actions[action];
    worker->user = copy_text(user);
    worker->job.path = worker->path = copy_text(path);
    worker->job.argument = argument;
    worker->job.max_entries = max_entries;
    worker->job.follow = flags & OP_FOLLOW;
    worker->job.input = worker->job.output = worker->job.error_path = -1;
    int status = begin(worker);
    if (status < 0) {
        worker->failure = FAILURE_PLATFORM;
        worker->error = -status;
        finish(worker);
    } else {
        op_begin_input(&worker->op, input, flags);
    }
    return true;
}

static int make_workdir(const char *path)
{
    struct identity owner;
    PASS(identity_find(&owner, ""));
    PASS(identity_assume_for_files(&(struct identity){0}));
    scoped_fd directory = path_make_directories(path);
    PASS(directory);
    TRY(fchownat(directory, "", owner.uid, owner.gid, AT_EMPTY_PATH));
    return 0;
}

static void *make_workdir_thread(void *path)
{
    return (void *)(intptr_t)make_workdir(path);
}

int worker_make_workdir(const char *path)
{
    struct stat found;
    if (stat(path, &found) == 0)
        return S_ISDIR(found.st_mode) ? 0 : -ENOTDIR;
    pthread_t thread;
    void *status;
    PASS(start_thread(&thread, make_workdir_thread, (void *)(uintptr_t)path));
#ifdef __SANITIZE_ADDRESS__
    /* The sanitiser asks for each new thread's affinity, which only this thread can answer. */
    while (pthread_tryjoin_np(thread, &status) == EBUSY)
        notifications_serve();
#else
    pthread_join(thread, &status);
#endif
    return (int)(intptr_t)status;
}
