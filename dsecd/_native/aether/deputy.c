#include "deputy.h"

#include <signal.h>

#include "child.h"
#include "common/kernel.h"
#include "common/scope.h"

/* The sandbox can stop a deputy, and one can be born past the sandbox's limit on processes. */
static pid_t deputies[32];

static pid_t *free_place(void)
{
    for (size_t i = 0; i < COUNT(deputies); i++)
        if (!deputies[i] || kill(deputies[i], 0) < 0)
            return &deputies[i];
    return NULL;
}

static _Noreturn void act(const struct call *call, struct cgroup *cgroup, deputy_function *work, int argument)
{
    int status = cgroup_enter(cgroup);
    /* A copy of a command's pipe would keep that open. */
    unsigned listener = (unsigned)call_listener;
    close_from_to(STDERR_FILENO + 1, listener - 1);
    close_from_to(listener + 1, ~0U);
    call_return(call, status < 0 ? -ENOMEM : work(call, argument));
    _exit(0);
}

void deputy_start(const struct call *call, deputy_function *work, int argument)
{
    struct cgroup *cgroup;
    pid_t *place = free_place();
    if (!place || cgroup_acquire(&cgroup) < 0) {
        call_return(call, -ENOBUFS);
        return;
    }
    oom_score_raise(&child_oom_score);
    pid_t pid = cgroup_fork(cgroup);
    if (pid == 0)
        act(call, cgroup, work, argument);
    oom_score_restore(&child_oom_score);
    cgroup_release(cgroup);
    if (pid < 0)
        call_return(call, -ENOBUFS);
    else
        *place = pid;
}
