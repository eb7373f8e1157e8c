/* aether's children: starting, reaping and ending them, each with a cgroup of its own. */
#pragma once

#include "child.h"
#include "op.h"

/*
 * When a command ends while others hold its output open, they get this long to close it. A filter
 * such as `exec > >(tee log)` is still passing on the last lines; a daemon never closes it.
 */
#define OUTPUT_TIMEOUT (100 * SCALED_MILLISECOND)

/* A killed tree is waited for this long. Only a process stuck in the kernel takes longer. */
#define KILL_TIMEOUT (30000 * MILLISECOND)

struct process {
    struct process *next; /* among those not yet reaped */
    struct op *op;        /* it gets the pid, the wait status, and any failure to start */
    pid_t pid;            /* 0 once it has been reaped */
    struct cgroup *cgroup;
    struct watch report;
    struct timer timer;
    uint64_t started, exited, killed;
    /* Called when it has exited; or after process_kill, when its whole tree is gone. */
    void (*ended)(struct process *process);
    /* If set, it is called at each ptrace stop, and must let the process go on. */
    void (*stopped)(struct process *process, int wait_status);
};

int process_init(void);

/* An input of -1 is an empty one. A kept operation is accepted if its program starts. */
int process_start(struct process *process, struct child *child);

/* Reaps it now, if it has exited. */
bool process_has_exited(struct process *process);

/* Of the process alone. */
uint64_t process_cpu_ns(const struct process *process);
bool process_is_runnable(const struct process *process);

/* One that its cgroup no longer lists, and that it has not yet reaped. */
bool process_has_dying_child(const struct process *process);

void process_kill(struct process *process);

/* Ends the operation, which may free it. What is left in the cgroup goes on. */
void process_finish(struct process *process);

/* Puts what its cgroup has used since the last call in the result. */
void process_account(struct process *process, struct op_result *result);

/* Collects every child that has exited, so that the next command sees no zombie. */
void process_reap(void);

/*
 * The last moment at which the sandbox had a process, on the monotonic clock. It is 0 if it has
 * never had one, and UINT64_MAX while it has one.
 */
uint64_t process_last_seen_ns(void);
