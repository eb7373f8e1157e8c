/* Tracks aether's children through a signalfd for SIGCHLD. As PID 1, it also reaps orphans. */
#include "process.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ptrace.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <time.h>

#include "cgroup_usage.h"
#include "channel.h"
#include "common/scope.h"
#include "syscall_proxy.h"

#define PF_EXITING 4

static struct process *running;
static uint64_t last_reaped_ns;
static int null_device; /* opened early, since the sandbox may delete it */

/* Learn from the child's report pipe whether it failed to start, or has executed its program. */
static void read_report(struct process *process)
{
    struct op *op = process->op;
    struct child_failure failure;
    if (process->report.fd < 0)
        return;
    if (read(process->report.fd, &failure, sizeof failure) == sizeof failure) {
        op->result.failure = failure.failure;
        op->result.error = failure.error;
    } else if (op->retained) {
        op_accept(op);
    }
    watch_close(&process->report);
}

static void on_timer(struct timer *timer)
{
    struct process *process = OWNER(timer, struct process, timer);
    bool dying = process->killed && (process->pid || !cgroup_is_empty(process->cgroup));
    if (dying && now_ns() - process->killed < KILL_TIMEOUT) {
        timer_poll(timer, process->killed);
        return;
    }
    if (process->killed) {
        process_reap();
        timer_cancel(timer);
    }
    read_report(process);
    process->ended(process);
}

void process_reap(void)
{
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG | __WALL)) > 0;) {
        last_reaped_ns = monotonic_ns();
        struct process *process = running;
        while (process && process->pid != pid)
            process = process->next;
        if (!process) {
            syscall_proxy_note_exit(pid);
            continue;
        }
        if (WIFSTOPPED(status) && process->stopped) {
            process->stopped(process, status);
            continue;
        }
        if (WIFSTOPPED(status)) { /* it asked its parent to trace it; decline */
            ptrace(PTRACE_DETACH, pid, NULL, NULL);
            continue;
        }
        UNLINK(running, process);
        process->pid = 0;
        process->exited = now_ns();
        if (!process->killed)
            process->op->result.wait_status = status;
        timer_set(&process->timer, 0);
    }
}

uint64_t process_last_seen_ns(void)
{
    /* Orphans become aether's children, so the last process to end is always one of those. */
    siginfo_t child;
    bool has_children = waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT | __WALL) == 0;
    return has_children ? UINT64_MAX : last_reaped_ns;
}

bool process_has_exited(struct process *process)
{
    process_reap();
    return !process->pid;
}

uint64_t process_cpu_ns(const struct process *process)
{
    clockid_t clock;
    struct timespec used = {0};
    if (process->pid && clock_getcpuclockid(process->pid, &clock) == 0)
        clock_gettime(clock, &used);
    return (uint64_t)used.tv_sec * 1000 * MILLISECOND + (uint64_t)used.tv_nsec;
}

static void read_proc(pid_t pid, const char *file, char *text, size_t capacity)
{
    snprintf(text, capacity, "/proc/%d/task/%d/%s", pid, pid, file);
    scoped_fd fd = open(text, O_RDONLY | O_CLOEXEC);
    ssize_t size = read(fd, text, capacity - 1);
    text[size < 0 ? 0 : size] = '\0';
}

/* Return the letter of a process's state, or 0 if it has gone, and store its kernel flags. */
static char read_state(pid_t pid, unsigned *flags)
{
    char text[256], state = 0;
    read_proc(pid, "stat", text, sizeof text);
    const char *name_end = strrchr(text, ')');
    *flags = 0;
    if (name_end)
        sscanf(name_end, ") %c %*d %*d %*d %*d %*d %u", &state, flags);
    return state;
}

bool process_is_runnable(const struct process *process)
{
    unsigned flags;
    int state = read_state(process->pid, &flags);
    return state == 'R' || state == 'D'; /* no signal wakes it from D */
}

bool process_has_dying_child(const struct process *process)
{
    char text[4096], *next = text;
    read_proc(process->pid, "children", text, sizeof text);
    unsigned flags;
    for (long child; (child = strtol(next, &next, 10)) > 0;)
        if (read_state((pid_t)child, &flags) && flags & PF_EXITING)
            return true;
    return false;
}

void process_kill(struct process *process)
{
    if (process->killed)
        return;
    process->killed = now_ns();
    if (process->pid) {
        process->op->result.wait_status = SIGKILL;
        kill(process->pid, SIGKILL); /* it may not have reached its cgroup yet */
    }
    cgroup_kill(process->cgroup);
    timer_poll(&process->timer, process->killed);
}

static void on_report(struct watch *watch)
{
    read_report(OWNER(watch, struct process, report));
}

void process_account(struct process *process, struct op_result *result)
{
    struct cgroup_usage usage = cgroup_usage(process->cgroup);
    result->cpu_ns = usage.cpu_ns;
    result->stalled_ns = usage.stalled_ns;
    result->memory_stalled_ns = usage.memory_stalled_ns;
    result->oom_kills = usage.oom_kills;
    result->waits.rules_out_kills = usage.rules_out_kills;
}

void process_finish(struct process *process)
{
    struct cgroup *cgroup = process->cgroup;
    UNLINK(running, process);
    timer_cancel(&process->timer);
    op_finish(process->op);
    channel_flush(); /* the caller need not wait for the cgroup's release */
    cgroup_release(cgroup);
}

int process_start(struct process *process, struct child *child)
{
    int ends[2];
    TRY(pipe2(ends, O_CLOEXEC | O_NONBLOCK));
    scoped_fd report_out = ends[0];
    scoped_fd report_in = ends[1];
    PASS(cgroup_acquire(&process->cgroup));

    if (child->stdio[0] < 0)
        child->stdio[0] = null_device;
    child->report = report_in;
    child->cgroup = process->cgroup;
    process->started = now_ns();
    process->pid = child_start(child, process->cgroup);
    if (process->pid < 0) {
        int error = errno;
        cgroup_release(process->cgroup);
        return -error;
    }
    process->op->pid = (uint32_t)process->pid;
    process->timer.expired = on_timer;
    process->report = (struct watch){.fd = take_fd(&report_out), .ready = on_report};
    if (process->op->retained)
        watch_set(&process->report, EPOLLIN);
    process->next = running;
    running = process;
    return 0;
}

static void on_signal(struct watch *watch)
{
    struct signalfd_siginfo signal;
    if (read(watch->fd, &signal, sizeof signal) > 0)
        process_reap();
}

int process_init(void)
{
    static struct watch signals = {.ready = on_signal};
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGCHLD);
    TRY(signals.fd = signalfd(-1, &set, SFD_NONBLOCK | SFD_CLOEXEC));
    TRY(null_device = open("/dev/null", O_RDONLY | O_CLOEXEC));
    return watch_set(&signals, EPOLLIN);
}
