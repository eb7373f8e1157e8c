/* Starts the proxy processes, and makes sure that each call gets an answer. */
#include "syscall_proxy.h"

#include <signal.h>
#include <sys/wait.h>

#include "child.h"
#include "common/kernel.h"
#include "common/scope.h"
#include "loop.h"

#define CHECK_INTERVAL (500 * MILLISECOND)

/* There are few proxies, since each can be forked beyond the sandbox's limit on processes. */
static struct proxy {
    pid_t pid; /* 0 in an unused entry */
    uint64_t call_id;
} proxies[32];

static struct proxy *find(pid_t pid)
{
    for (size_t i = 0; i < COUNT(proxies); i++)
        if (proxies[i].pid == pid)
            return &proxies[i];
    return NULL;
}

/*
 * Kill any proxy that the sandbox has stopped. It would keep its copy of aether's memory, and keep
 * its caller waiting.
 */
static void kill_stopped_proxies(struct timer *timer)
{
    for (size_t i = 0; i < COUNT(proxies); i++) {
        if (!proxies[i].pid)
            continue;
        siginfo_t stop = {0};
        if (waitid(P_PID, (id_t)proxies[i].pid, &stop, WSTOPPED | WNOHANG) == 0 && stop.si_pid)
            kill(stop.si_pid, SIGKILL);
        timer_set(timer, now_ns() + CHECK_INTERVAL);
    }
}

void syscall_proxy_note_exit(pid_t pid)
{
    struct proxy *proxy = find(pid);
    if (proxy) {
        call_return(&(struct call){.id = proxy->call_id}, -ENOMEM); /* no effect if it answered */
        proxy->pid = 0;
    }
}

static _Noreturn void act(const struct call *call, struct cgroup *cgroup, proxied_function *work,
                          int argument)
{
    int status = cgroup_enter(cgroup);
    /* A copy of a command's pipe would keep the pipe open, so only the listener stays. */
    unsigned listener = (unsigned)call_listener;
    close_from_to(STDERR_FILENO + 1, listener - 1);
    close_from_to(listener + 1, ~0U);
    call_return(call, status < 0 ? -ENOMEM : work(call, argument));
    _exit(0);
}

void syscall_proxy_start(const struct call *call, proxied_function *work, int argument)
{
    static struct timer next_check = {.expired = kill_stopped_proxies};
    struct cgroup *cgroup;
    struct proxy *unused = find(0);
    if (!unused || cgroup_acquire(&cgroup) < 0) {
        call_return(call, -ENOBUFS);
        return;
    }
    oom_score_raise(&child_oom_score);
    pid_t pid = cgroup_fork(cgroup);
    if (pid == 0)
        act(call, cgroup, work, argument);
    oom_score_restore(&child_oom_score);
    cgroup_release(cgroup);
    if (pid < 0) {
        call_return(call, -ENOBUFS);
        return;
    }
    *unused = (struct proxy){pid, call->id};
    kill_stopped_proxies(&next_check);
}
