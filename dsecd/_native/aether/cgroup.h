/*
 * The cgroups of commands.
 *
 * Each command has a cgroup to itself, through which aether kills its whole process tree and counts
 * what it used. Making a cgroup costs more than starting a small program, so an emptied one serves
 * the next command.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "common/cpu_wait.h"

#define MAX_JOINS 4

/* The descriptors of the sandbox's cgroups, which the launcher opened for aether. */
struct cgroup_setup {
    int commands;         /* the v2 directory that holds the commands' cgroups */
    int memory;           /* the sandbox's v1 memory directory, or -1 */
    int memory_tasks;     /* its `tasks` file, or -1 */
    int joins[MAX_JOINS]; /* the `tasks` files of the sandbox's other v1 cgroups */
    size_t join_count;
};

struct cgroup_usage {
    uint64_t cpu_ns, oom_kills;
    uint64_t stalled_ns;        /* time waited for CPUs that others than the sandbox had */
    uint64_t memory_stalled_ns; /* 0 if the sandbox met its own memory limit meanwhile */
    /*
     * Whether no process of the sandbox has ever been killed for memory, as far as that comes for
     * free. On v1, the daemon would have to read the host's whole /proc/vmstat to find out.
     */
    bool rules_out_kills;
};

struct cgroup;

int cgroup_init(const struct cgroup_setup *setup);

/* Get an empty cgroup for a command, by reusing one or making one. */
int cgroup_acquire(struct cgroup **cgroup);

/* Fork, with the child in the cgroup. The child must call cgroup_enter. */
pid_t cgroup_fork(struct cgroup *cgroup);

/*
 * Put the calling child under the sandbox's limits, and in a cgroup namespace that is rooted at its
 * own cgroup. In a microVM, all commands share one namespace, rooted at the cgroup above theirs.
 */
int cgroup_enter(const struct cgroup *cgroup);

int cgroup_kill(struct cgroup *cgroup);
bool cgroup_is_empty(const struct cgroup *cgroup);
bool cgroup_has_runnable_thread(const struct cgroup *cgroup);

/*
 * Send a signal to the "others": the processes in the cgroup itself besides `shell`. Return how
 * many there were. This serves a session, whose shell stays while its commands come and go.
 */
size_t cgroup_signal_others(const struct cgroup *cgroup, pid_t shell, int number);
/*
 * Move the others to a child cgroup, where only cgroup_kill reaches them and their CPU time is
 * counted apart. Return how many there were.
 */
size_t cgroup_move_to_background(struct cgroup *cgroup, pid_t shell);

/* Freeze or thaw one cgroup. It stays frozen for as long as the sandbox is paused. */
int cgroup_freeze(struct cgroup *cgroup, bool frozen);

/* Freeze or thaw all the commands' cgroups, to match loop_is_paused. */
void cgroup_follow_pause(void);

/*
 * Add a sample to `wait`, which starts zeroed, and return how long the command has waited for CPUs
 * that others had. `cpu_ns` is the result of cgroup_sandbox_cpu_ns.
 */
uint64_t cgroup_sample_cpu_wait(struct cgroup *cgroup, struct cpu_wait *wait, uint64_t cpu_ns);

/* Return the CPU time of the command alone, without a session's background processes. */
uint64_t cgroup_command_cpu_ns(const struct cgroup *cgroup);

/* These two count all the sandbox's processes, since the sandbox started. */
uint64_t cgroup_sandbox_cpu_ns(void);
uint64_t cgroup_sandbox_io_wait_ns(void);
#define CGROUP_UNKNOWN UINT64_MAX /* the kernel has no pressure accounting */

/* Return what the cgroup has used since it was acquired, or since the last call. */
struct cgroup_usage cgroup_usage(struct cgroup *cgroup);

/*
 * Give the cgroup back. Processes that are still in it go on, and it is not reused until they are
 * gone.
 */
void cgroup_release(struct cgroup *cgroup);
