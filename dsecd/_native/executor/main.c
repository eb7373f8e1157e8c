/*
 * An executor runs function calls, one at a time, each in a new jail.
 *
 * It is PID 1 of a container whose root is read-only. Like aether, it stands outside the
 * container's limits, under an id that is not mapped there. Each argument names a descriptor:
 *
 *   channel=N   the connection to the daemon, with which the executor ends
 *   key=N       a file that starts with the seccomp filter's key
 *   library=N   the library built from forks.c, for Python to load
 *   score=N     the executor's own oom_score_adj
 *   commands=N, memory=N, tasks=N, join=N   its cgroups, as for aether
 *
 * The executor's exit code is the errno that stopped it.
 */
#include <fcntl.h>
#include <malloc.h>
#include <stdio.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "common/kernel.h"
#include "common/scope.h"
#include "fork_server.h"
#include "input.h"
#include "machine.h"
#include "run.h"

uint64_t filter_key;

static struct fork_server_setup setup;
static int server;

#ifdef __SANITIZE_ADDRESS__
const char *__asan_default_options(void);
const char *__asan_default_options(void)
{
    return "detect_leaks=0";
}
#endif

/*
 * Make a run's standard streams and its socket. The input is a file, so that a program can also map
 * it, or ask for its size.
 */
static int open_streams(struct run *run, int theirs[CALL_SOCKET + 1], int *call_socket)
{
    int ends[2];
    TRY(theirs[0] = memfd_create("stdin", MFD_CLOEXEC));
    for (size_t index = 0; index < OUTPUT_COUNT; index++) {
        TRY(pipe2(ends, O_CLOEXEC));
        TRY(fcntl(run->pipes[index] = ends[0], F_SETFL, O_NONBLOCK));
        theirs[index + 1] = ends[1];
    }
    TRY(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends));
    *call_socket = ends[0];
    theirs[CALL_SOCKET] = ends[1];
    return 0;
}

static int take_arguments(char **arguments)
{
    int key = -1, commands = -1, memory = -1;
    for (int fd; *arguments; arguments++) {
        const char *word = *arguments;
        if (setup.join_count < MAX_JOINS &&
            (sscanf(word, "join=%d", &fd) || sscanf(word, "tasks=%d", &fd)))
            setup.joins[setup.join_count++] = fd;
        else if (!sscanf(word, "channel=%d", &channel) && !sscanf(word, "key=%d", &key) &&
                 !sscanf(word, "commands=%d", &commands) && !sscanf(word, "memory=%d", &memory) &&
                 !sscanf(word, "library=%d", &setup.library) &&
                 !sscanf(word, "score=%d", &setup.oom_score.file))
            return -EINVAL;
    }
    TRY(pread(key, &filter_key, sizeof filter_key, 0));
    close(key);
    PASS(oom_score_init(&setup.oom_score));
    TRY(mkdirat(commands, "calls", 0755));
    TRY(setup.cgroup = openat(commands, "calls", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    return run_init(setup.cgroup, memory);
}

/*
 * Make the files that the executor creates from here on belong to that user. Changing the file
 * system uid clears some effective capabilities, so they are raised again.
 */
static void own_files_as(const struct identity *identity)
{
    setfsgid(identity->gid);
    setfsuid(identity->uid);
    set_capabilities(permitted_capabilities(), permitted_capabilities(), 0);
}

/* Handle the daemon's first request, which starts the fork server. */
static int start_fork_server(void)
{
    static struct words argv, masks, variables;
    struct run run = {0};
    PASS(input_take(&run.request, sizeof run.request));
    PASS(input_take_words(&argv, run.request.argv_size));
    PASS(input_take_words(&masks, run.request.paths_size));
    PASS(input_take_words(&variables, run.request.variables_size));
    if (!variables.list[0] || identity_find(&setup.identity, variables.list[0]) < 0) {
        run.reply.ending = EXECUTOR_NO_SUCH_USER;
        return write_all(channel, &run.reply, sizeof run.reply) ?: -ENOENT;
    }
    setup.argv = argv.list;
    setup.environment = variables.list + 1;
    own_files_as(&setup.identity);
    setup.stack_size = run.request.stack_size;
    PASS(jail_init(masks.list));
    PASS(machine_resize(&run.request));
    PASS(open_streams(&run, setup.descriptors, &server));
    run.server = server;
    run_begin(&run);
    own_files_as(&(struct identity){0}); /* the cgroups are root's */
    PASS(fork_server_start(&setup));
    own_files_as(&setup.identity);
    for (size_t i = 0; i < COUNT(setup.descriptors); i++)
        close(setup.descriptors[i]);
    PASS(machine_listen(server));
    PASS(outputs_init());
    PASS(run_watch(&run));
    return run_answer(&run, (char *[]){NULL});
}

/* Prepare a jail, wait for the next request, run its call and answer it. */
static int serve_call(void)
{
    struct run run = {.server = server, .is_call = true};
    int theirs[CALL_DESCRIPTORS];
    scoped_fd call_socket = -1;

    /* This much is done ahead, so that the child is waiting when the request comes. */
    PASS(jail_open());
    PASS(open_streams(&run, theirs, &call_socket));
    scoped_fd input = theirs[0];
    memcpy(theirs + CALL_NAMESPACES, jail_namespaces, sizeof jail_namespaces);
    PASS(fork_server_send_call(server, theirs));
    for (int i = 1; i <= CALL_SOCKET; i++)
        close(theirs[i]);
    PASS(run_await_child(call_socket));

    struct words argv, paths;
    PASS(input_take(&run.request, sizeof run.request));
    PASS(input_take_words(&argv, run.request.argv_size));
    PASS(input_take_words(&paths, run.request.paths_size));
    PASS(machine_resize(&run.request));
    for (uint32_t i = 0; i < run.request.file_count; i++)
        PASS(input_take_file(AT_FDCWD));
    PASS(input_copy(input, run.request.input_size));
    TRY(lseek(input, 0, SEEK_SET));
    close_fd(&input);

    struct iovec start[] = {{&run.request.stack_size, sizeof(uint64_t)}, {argv.text, argv.size}};
    run_begin(&run);
    TRY(sendmsg(call_socket, &(struct msghdr){.msg_iov = start, .msg_iovlen = COUNT(start)},
                MSG_NOSIGNAL));
    PASS(run_watch(&run));
    if (argv.size)
        recv(call_socket, &run.reply.exec_error, sizeof run.reply.exec_error, MSG_DONTWAIT);
    PASS(run_answer(&run, paths.list));
    words_free(&argv);
    words_free(&paths);
    jail_await_empty();
    return 0;
}

static int start(char **arguments)
{
    TRY(prctl(PR_SET_NAME, "executor"));
    own_files_as(&(struct identity){0});
    TRY(prctl(PR_SET_DUMPABLE, 0));
    umask(022);
    mallopt(M_MMAP_THRESHOLD, 256 << 10); /* a fixed threshold gives large buffers back */
    mallopt(M_ARENA_MAX, 1);
    /*
     * Closing the launcher's channel tells the daemon that we run. Descriptors 0 to 3 stay taken,
     * since the fork server overwrites those numbers.
     */
    int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    TRY(null);
    TRY(dup2(null, STDIN_FILENO));
    PASS(take_arguments(arguments));
    return start_fork_server();
}

int main(int count, char **arguments)
{
    int status = count > 0 ? start(arguments + 1) : -EINVAL;
    while (status == 0)
        status = serve_call();
    return -status;
}
