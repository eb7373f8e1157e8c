/*
 * Fuzzes aether's channel, requests, operations and sessions, through a real socket.
 *
 * Nothing is run. A simulated process writes its arguments to each of its descriptors, which also
 * lets an input forge a shell's reports.
 */
#include <assert.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "aether/cgroup_usage.h"
#include "aether/channel.h"
#include "aether/fifo.h"
#include "aether/retained.h"
#include "aether/process.h"
#include "common/scope.h"

/*
 * The clock of a command that never ends wakes aether for ever, so only this much time is skipped.
 */
#define MAX_SKIPPED (1000 * 1000 * MILLISECOND)

static bool is_idle;
static uint64_t skipped_ns, skip_until_ns;

int __real_epoll_wait(int, struct epoll_event *, int, int);
int __wrap_epoll_wait(int fd, struct epoll_event *events, int count, int timeout)
{
    int found = __real_epoll_wait(fd, events, count, 0);
    if (!found && timeout > 0 && timeout < 100000 && skipped_ns < skip_until_ns)
        skipped_ns += (uint64_t)timeout * MILLISECOND * 8;
    else
        is_idle = !found;
    return found;
}

int __wrap_clock_gettime(clockid_t clock, struct timespec *now)
{
    *now = (struct timespec){1 + skipped_ns / 1000000000, skipped_ns % 1000000000};
    return 0;
}

int __real_connect(int, const struct sockaddr *, socklen_t);
int __wrap_connect(int fd, const struct sockaddr *to, socklen_t size)
{
    return errno = ECONNREFUSED, -1;
}
int __real_bind(int, const struct sockaddr *, socklen_t);
int __wrap_bind(int fd, const struct sockaddr *to, socklen_t size)
{
    return errno = EADDRINUSE, -1;
}
int __wrap_pthread_create(void *thread, void *settings, void *run, void *argument)
{
    return EAGAIN;
}
int __wrap_kill(pid_t pid, int number) { return assert(pid > 1 || pid < -1), 0; }
long __wrap_ptrace(int request, ...) { return errno = EPERM, -1; }
ssize_t __wrap_getrandom(void *data, size_t size, unsigned flags)
{
    return memset(data, 0, size), size;
}

int fifo_make(struct fifo *fifo) { return -ENOSPC; }
int fifo_open(const struct fifo *fifo, int flags) { return -ENOENT; }
void fifo_unlink(struct fifo *fifo) {}

size_t cgroup_signal_others(const struct cgroup *cgroup, pid_t shell, int number) { return 0; }
size_t cgroup_move_to_background(struct cgroup *cgroup, pid_t shell) { return 0; }
int cgroup_freeze(struct cgroup *cgroup, bool frozen) { return 0; }
void cgroup_follow_pause(void) {}
uint64_t cgroup_sample_cpu_wait(struct cgroup *cgroup, struct cpu_wait *wait, uint64_t cpu_ns)
{
    return 0;
}
uint64_t cgroup_command_cpu_ns(const struct cgroup *cgroup) { return 0; }
uint64_t cgroup_sandbox_cpu_ns(void) { return 0; }
uint64_t cgroup_sandbox_io_wait_ns(void) { return 0; }
uint64_t cgroup_others_cpu_ns(const struct cgroup *own) { return 0; }
uint64_t cgroup_others_io_wait_ns(const struct cgroup *own) { return 0; }
void cgroup_prepare(void) {}
int cgroup_acquire(struct cgroup **cgroup) { return -ENOSYS; }
void cgroup_release(struct cgroup *cgroup) {}
pid_t cgroup_fork(struct cgroup *cgroup) { return errno = ENOSYS, -1; }
int cgroup_enter(const struct cgroup *cgroup) { return -ENOSYS; }
bool cgroup_is_empty(const struct cgroup *cgroup) { return true; }
bool cgroup_has_runnable_thread(const struct cgroup *cgroup) { return false; }
struct cgroup_usage cgroup_usage(struct cgroup *cgroup) { return (struct cgroup_usage){0}; }

static void on_exit_time(struct timer *timer)
{
    struct process *process = OWNER(timer, struct process, timer);
    process->pid = 0;
    process->exited = now_ns();
    process->ended(process);
}

int process_start(struct process *process, struct child *child)
{
    for (const char **word = child->argv + 1; *word; word++)
        for (int i = 0; i < 3; i++)
            (void)!write(child->stdio[i], *word, strnlen(*word, 256));
    process->pid = 2;
    process->started = now_ns();
    process->timer.expired = on_exit_time;
    timer_set(&process->timer, now_ns() + strlen(child->cwd) * MILLISECOND);
    if (process->op->retained)
        op_accept(process->op);
    return 0;
}

void process_kill(struct process *process)
{
    process->killed = now_ns();
    timer_set(&process->timer, 0);
}

void process_finish(struct process *process)
{
    timer_cancel(&process->timer);
    op_finish(process->op);
}

bool process_has_exited(struct process *process) { return !process->pid; }
bool process_is_runnable(const struct process *process) { return false; }
bool process_has_dying_child(const struct process *process) { return false; }
uint64_t process_cpu_ns(const struct process *process) { return 0; }
void process_account(struct process *process, struct op_result *result) {}
void process_reap(void) {}
uint64_t process_last_seen_ns(void) { return 0; }

static struct sockaddr_un address = {.sun_family = AF_UNIX};
static socklen_t address_size = sizeof address;

int LLVMFuzzerInitialize(int *count, char ***arguments)
{
    signal(SIGPIPE, SIG_IGN);
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
    assert(__real_bind(listener, (struct sockaddr *)&address, sizeof address.sun_family) == 0);
    assert(getsockname(listener, (struct sockaddr *)&address, &address_size) == 0);
    assert(listen(listener, 4) == 0 && loop_init() == 0 && channel_init(-1, listener, false) == 0);
    return 0;
}

static void run_until_idle(int fd)
{
    static char answers[1 << 16];
    int iterations = 0;
    skip_until_ns = skipped_ns + MAX_SKIPPED;
    for (is_idle = false; !is_idle; loop_run_once()) {
        assert(++iterations < 100000); /* aether would spin for ever */
        channel_flush();
        while (recv(fd, answers, sizeof answers, MSG_DONTWAIT) > 0)
            continue;
    }
}

static int lowest_free_descriptor(void)
{
    scoped_fd fd = dup(STDERR_FILENO);
    return fd;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    int before = lowest_free_descriptor(), fd = socket(AF_UNIX, SOCK_STREAM, 0);
    assert(__real_connect(fd, (struct sockaddr *)&address, address_size) == 0);
    (void)!write(fd, data, size / 2);
    run_until_idle(fd);
    (void)!write(fd, data + size / 2, size - size / 2);
    run_until_idle(fd);

    for (struct handle *handle; (handle = handle_next(NULL));)
        handle_release(handle);
    struct frame_header header;
    for (size_t at = 0; at + sizeof header <= size; at += sizeof header + header.size) {
        memcpy(&header, data + at, sizeof header);
        if (op_find(header.id))
            retained_forget(op_find(header.id));
    }
    close(fd);
    run_until_idle(-1);
    assert(lowest_free_descriptor() == before);
    return 0;
}
