/*
 * Each command has a cgroup to itself, which ends its whole tree and counts what it used. Making
 * one costs more than starting a small program, so an emptied one serves the next command.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "common/cpu_wait.h"

#define MAX_JOINS 4

struct cgroup_setup {
    int commands;         /* the v2 folder that holds the commands' cgroups */
    int memory;           /* the sandbox's v1 memory folder, or -1 */
    int memory_tasks;     /* its `tasks` file, or -1 */
    int joins[MAX_JOINS]; /* the `tasks` files of the sandbox's other v1 cgroups */
    size_t join_count;
};

struct cgroup_usage {
    uint64_t cpu_ns, oom_kills;
    uint64_t stalled_ns;        /* while others than the sandbox had the CPUs */
    uint64_t memory_stalled_ns; /* 0 if the sandbox has met its own limit meanwhile */
};

struct cgroup;

int cgroup_init(const struct cgroup_setup *setup);

int cgroup_acquire(struct cgroup **cgroup);

/* Like fork. The child must call cgroup_enter. */
pid_t cgroup_fork(struct cgroup *cgroup);

/*
 * Puts the calling child under the sandbox's limits, and in a cgroup namespace that is rooted in its
 * own cgroup. In a microVM, all commands share one that is rooted in the cgroup above theirs.
 */
int cgroup_enter(const struct cgroup *cgroup);

int cgroup_kill(struct cgroup *cgroup);
bool cgroup_is_empty(const struct cgroup *cgroup);
bool cgroup_has_runnable_thread(const struct cgroup *cgroup);

/*
 * For a session, whose shell stays while its commands come and go. "Others" are the processes in the
 * cgroup itself besides `shell`. Each of these returns how many it found.
 */
size_t cgroup_signal_others(const struct cgroup *cgroup, pid_t shell, int number);
/* Moves them to a child cgroup, where only cgroup_kill reaches them and their CPU time is apart. */
size_t cgroup_move_to_background(struct cgroup *cgroup, pid_t shell);

int cgroup_freeze(struct cgroup *cgroup, bool frozen);

/* Freezes or thaws them all, as loop_is_paused says. */
void cgroup_follow_pause(void);

/*
 * Adds a sample to `wait`, which starts zeroed, and says how long the command has waited for CPUs
 * that others had. `cpu_ns` is what the next function gives.
 */
uint64_t cgroup_sample_cpu_wait(struct cgroup *cgroup, struct cpu_wait *wait, uint64_t cpu_ns);

/* Of the command alone, without what a session has set aside. */
uint64_t cgroup_command_cpu_ns(const struct cgroup *cgroup);

/* These two count all the sandbox's processes, since its start. */
uint64_t cgroup_sandbox_cpu_ns(void);
uint64_t cgroup_sandbox_io_wait_ns(void);
#define CGROUP_UNKNOWN UINT64_MAX /* the kernel has no pressure accounting */

/* Since it was acquired, or since the last call. */
struct cgroup_usage cgroup_usage(struct cgroup *cgroup);

/* Processes that are still in it go on, and it is not reused until they are gone. */
void cgroup_release(struct cgroup *cgroup);
