/* Polls a run's cgroup to enforce its limits on wall and CPU time, and builds the reply. */
#include "run.h"

#include <fcntl.h>
#include <poll.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>

#include "common/kernel.h"
#include "common/scope.h"
#include "common/starvation.h"
#include "fork_server.h"
#include "input.h"

#define SECOND 1000000000ULL
#define KILL_TIMEOUT_NS (60 * SECOND)
/* The first check comes this late. Most calls have ended by then, and are spared the readings. */
#define FIRST_CHECK_NS (SECOND / 50)

static int cpu_file, cpu_pressure, memory_pressure, io_pressure, kills_file;
static int calls_cgroup, own_proc;
static uint64_t cpu_count;

int run_init(int cgroup, int memory)
{
    cpu_count = (uint64_t)sysconf(_SC_NPROCESSORS_ONLN);
    calls_cgroup = cgroup;
    TRY(own_proc = open("/proc", O_PATH | O_DIRECTORY | O_CLOEXEC)); /* each jail covers it */
    /* The host may lack these three, and they then read as 0. */
    cpu_pressure = openat(cgroup, "cpu.pressure", O_RDONLY | O_CLOEXEC);
    memory_pressure = openat(cgroup, "memory.pressure", O_RDONLY | O_CLOEXEC);
    io_pressure = openat(cgroup, "io.pressure", O_RDONLY | O_CLOEXEC);
    TRY(cpu_file = openat(cgroup, "cpu.stat", O_RDONLY | O_CLOEXEC));
    TRY(kills_file = memory >= 0 ? openat(memory, "memory.oom_control", O_RDONLY | O_CLOEXEC)
                                 : openat(cgroup, "memory.events", O_RDONLY | O_CLOEXEC));
    return 0;
}

/* Return the number after the last `label` in a file, or 0. */
static uint64_t read_number(int fd, const char *label)
{
    char text[512];
    ssize_t size = pread(fd, text, sizeof text - 1, 0);
    text[size < 0 ? 0 : size] = '\0';
    uint64_t number = 0;
    for (const char *found = text; (found = strstr(found, label)); found++)
        number = strtoull(found + strlen(label), NULL, 10);
    return number;
}

static uint64_t clock_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

static uint64_t now_ns(void)
{
    return clock_ns(CLOCK_MONOTONIC);
}

static uint64_t cpu_ns(void)
{
    return 1000 * read_number(cpu_file, "usage_usec ");
}

static struct stalls read_stalls(void)
{
    return (struct stalls){
        .cpu_ns = 1000 * read_number(cpu_pressure, "total="),
        .memory_ns = 1000 * read_number(memory_pressure, "total="),
        .io_ns = 1000 * read_number(io_pressure, "total="),
    };
}

void run_begin(struct run *run)
{
    run->cpu_before = cpu_ns();
    run->kills_before = read_number(kills_file, "oom_kill ");
    run->reply = (struct executor_reply){.started_ns = now_ns()};
}

/* Kill the run if it is past a limit. Return how long to wait before the next check. */
static uint64_t enforce_limits(struct run *run)
{
    const struct executor_request *limits = &run->request;
    struct executor_reply *reply = &run->reply;
    struct cpu_sample sample = {now_ns(), 1000 * read_number(cpu_pressure, "total="), cpu_ns(), 0};
    uint64_t cpu = sample.used_ns - run->cpu_before;
    /*
     * A call that waits for a CPU while the executor works for it has not been kept waiting by
     * others.
     */
    sample.used_ns += clock_ns(CLOCK_PROCESS_CPUTIME_ID);
    if (run->counts_stalls) {
        cpu_wait_add(&run->cpu_wait, sample, own_proc, calls_cgroup);
    } else {
        run->counts_stalls = true;
        run->stalls_before = read_stalls();
        run->stalls_before.cpu_ns = sample.pressure_ns;
        run->cpu_wait.last = sample;
    }
    uint64_t wall = sample.wall_ns - reply->started_ns;
    uint64_t stalled = cpu_wait_ns(&run->cpu_wait, sample.pressure_ns - run->stalls_before.cpu_ns);
    uint64_t counted = wall - uncounted_ns(wall, cpu, stalled);
    reply->was_starved = counted < limits->wall_ns && is_starved(wall, counted, limits->wall_ns);
    if (counted < limits->wall_ns && cpu < limits->cpu_ns && !reply->was_starved) {
        uint64_t left = MIN(limits->wall_ns - counted, (limits->cpu_ns - cpu) / cpu_count);
        return MIN(left + SECOND / 1000, cpu_wait_next_interval(&run->cpu_wait, now_ns()));
    }
    reply->ending = cpu < limits->cpu_ns ? EXECUTOR_BY_WALL_TIME : EXECUTOR_BY_CPU_TIME;
    jail_kill();
    return KILL_TIMEOUT_NS;
}

/*
 * Return whether the fork server is stopped. A call cannot signal it, so that is the host's doing.
 */
static bool is_server_stopped(void)
{
    siginfo_t child = {0};
    return waitid(P_ALL, 0, &child, WSTOPPED | WNOHANG) == 0 && child.si_pid;
}

static void account(struct run *run)
{
    struct executor_reply *reply = &run->reply;
    reply->duration_ns = now_ns() - reply->started_ns;
    reply->cpu_ns = cpu_ns() - run->cpu_before;
    if (reply->ending == EXECUTOR_BY_ITSELF && reply->cpu_ns > run->request.cpu_ns)
        reply->ending = EXECUTOR_BY_CPU_TIME;
    if (run->counts_stalls) {
        struct stalls now = read_stalls();
        reply->stalled_ns = cpu_wait_ns(&run->cpu_wait, now.cpu_ns - run->stalls_before.cpu_ns);
        reply->memory_stalled_ns = now.memory_ns - run->stalls_before.memory_ns;
        reply->io_stalled_ns = now.io_ns - run->stalls_before.io_ns;
    }
    reply->oom_kills = read_number(kills_file, "oom_kill ") - run->kills_before;
}

int run_await_child(int call_socket)
{
    for (;;) {
        struct pollfd watched[] = {{call_socket, POLLIN, 0}};
        TRY(poll(watched, COUNT(watched), CPU_WAIT_INTERVAL_NS / 1000000));
        if (watched[0].revents)
            return read(call_socket, &(char){0}, 1) == 1 ? 0 : -ECHILD;
        if (is_server_stopped())
            return -EHOSTDOWN;
    }
}

int run_watch(struct run *run)
{
    uint64_t check_at = run->reply.started_ns + MIN(FIRST_CHECK_NS, run->request.wall_ns);
    outputs_begin(run->pipes, run->request.head, run->request.tail);
    for (bool has_report = false; !has_report;) {
        struct pollfd watched[] = {{run->server, POLLIN, 0}, {channel, POLLRDHUP, 0}};
        uint64_t now = now_ns(), wait = check_at > now ? check_at - now : 0;
        TRY(ppoll(watched, COUNT(watched),
                  &(struct timespec){(time_t)(wait / SECOND), (long)(wait % SECOND)}, NULL));
        if (watched[1].revents)
            return -EPIPE;
        if (!(has_report = watched[0].revents) && now_ns() >= check_at) {
            if (run->reply.ending)
                return -ETIME; /* the call has been killed, and the server says nothing */
            if (is_server_stopped())
                return -EHOSTDOWN; /* the daemon retries in another executor */
            check_at = enforce_limits(run);
            check_at += now_ns();
            if (run->reply.ending && !run->is_call)
                return 0;
        }
    }
    struct fork_report report = {0};
    if (read(run->server, &report, sizeof report) != sizeof report)
        run->reply.ending = EXECUTOR_SERVER_DIED;
    run->reply.wait_status = report.wait_status;
    run->reply.exec_error = report.exec_error;
    run->reply.peak_kib = report.peak_kib;
    account(run);
    return 0;
}

/*
 * Open a file to send back, take its size from `bytes_left`, and return that size or -1. The call
 * has shaped the tree, so only a regular file in its scratch space counts.
 */
static int64_t open_fetched(int *fd, const char *path, uint64_t *bytes_left)
{
    struct stat file;
    bool is_absolute = !strncmp(path, "/tmp/", strlen("/tmp/"));
    scoped_fd directory = open(is_absolute ? "/tmp" : ".", O_PATH | O_CLOEXEC);
    if (is_absolute)
        path += strlen("/tmp/");
    *fd = *path == '/' ? -1
                       : open_resolving(directory, path,
                                        O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC,
                                        0, RESOLVE_NO_XDEV | RESOLVE_NO_MAGICLINKS);
    if (*fd < 0 || fstat(*fd, &file) < 0 || !S_ISREG(file.st_mode) ||
        (uint64_t)file.st_size > *bytes_left)
        return -1;
    *bytes_left -= (uint64_t)file.st_size;
    return file.st_size;
}

static int send_file(int fd, int64_t size)
{
    PASS(write_all(channel, &size, sizeof size));
    for (off_t at = 0; at < size;)
        if (sendfile(channel, fd, &at, (size_t)(size - at)) <= 0)
            return -EIO;
    return 0;
}

int run_answer(struct run *run, char **paths)
{
    struct executor_reply *reply = &run->reply;
    bool has_server = reply->ending != EXECUTOR_SERVER_DIED;
    jail_kill();
    if (has_server && (*paths || run->request.awaits_empty || outputs_have_writer()))
        jail_await_empty();
    struct output outputs[OUTPUT_COUNT];
    PASS(outputs_finish(outputs));

    int fetched[EXECUTOR_MAX_FETCHED];
    int64_t sizes[EXECUTOR_MAX_FETCHED];
    size_t count = 0;
    for (uint64_t bytes_left = has_server ? run->request.max_fetched_size : 0; paths[count];
         count++) {
        if (count == EXECUTOR_MAX_FETCHED)
            return -E2BIG;
        sizes[count] = open_fetched(&fetched[count], paths[count], &bytes_left);
        reply->rest_size += sizeof *sizes + (uint64_t)MAX(sizes[count], 0);
    }
    struct iovec parts[1 + OUTPUT_COUNT] = {{reply, sizeof *reply}};
    for (size_t index = 0; index < OUTPUT_COUNT; index++) {
        reply->total[index] = outputs[index].total;
        reply->rest_size += reply->retained[index] = outputs[index].size;
        parts[index + 1] = (struct iovec){outputs[index].data, outputs[index].size};
    }
    /* The executor has no signal handler, so a blocking socket takes the whole message. */
    TRY(sendmsg(channel, &(struct msghdr){.msg_iov = parts, .msg_iovlen = COUNT(parts)},
                MSG_NOSIGNAL));
    for (size_t i = 0; i < count; i++) {
        PASS(send_file(fetched[i], sizes[i]));
        close_fd(&fetched[i]);
    }
    for (size_t index = 0; index < OUTPUT_COUNT; index++)
        free(outputs[index].data);
    return has_server ? 0 : -ECHILD;
}
