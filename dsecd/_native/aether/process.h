/* Starting, reaping and killing aether's children, each of which has a cgroup of its own. */
#pragma once

#include "child.h"
#include "op.h"

/* A killed tree is waited for this long. Only a process stuck in the kernel takes longer. */
#define KILL_TIMEOUT (30000 * MILLISECOND)

struct process {
    struct process *next; /* the list of those that are not yet reaped */
    struct op *op;        /* gets the pid, the wait status, and any failure to start */
    pid_t pid;            /* 0 once it has been reaped */
    struct cgroup *cgroup;
    struct watch report;
    struct timer timer;
    uint64_t started, exited, killed;
    /*
     * This is called when the process has exited or, after process_kill, when its whole tree is
     * gone.
     */
    void (*ended)(struct process *process);
    /* If set, this is called at each ptrace stop, and must let the process go on. */
    void (*stopped)(struct process *process, int wait_status);
};

int process_init(void);

/*
 * Start the child in a cgroup of its own. A standard input of -1 stands for /dev/null. A retained
 * operation is accepted once its program has started.
 */
int process_start(struct process *process, struct child *child);

/* Return whether the process has exited, and reap it if so. */
bool process_has_exited(struct process *process);

/* Return the CPU time of the process alone, without its children. */
uint64_t process_cpu_ns(const struct process *process);
bool process_is_runnable(const struct process *process);

/*
 * Return whether the process has a child that is exiting: one that its cgroup no longer lists, and
 * that it has not yet reaped.
 */
bool process_has_dying_child(const struct process *process);

void process_kill(struct process *process);

/* Finish the operation, which may free it. Whatever is left in the cgroup goes on running. */
void process_finish(struct process *process);

/* Put in the result what the process's cgroup has used since the last call. */
void process_account(struct process *process, struct op_result *result);

/* Reap every child that has exited, so that the next command sees no zombie. */
void process_reap(void);

/*
 * Return the last moment at which the sandbox had a process, on the monotonic clock. That is 0 if
 * it has never had one, and UINT64_MAX while it has one.
 */
uint64_t process_last_seen_ns(void);
