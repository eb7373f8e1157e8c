/*
 * The cgroups of commands.
 *
 * Each command has a cgroup to itself, through which aether kills its whole process tree and counts
 * what it used. Making a cgroup costs more than starting a small program, so an emptied one serves
 * the next command.
 */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#define MAX_JOINS 4

/* The descriptors of the sandbox's cgroups, which the launcher opened for aether. */
struct cgroup_setup {
    int commands;         /* the v2 directory that holds the commands' cgroups */
    int memory;           /* the sandbox's v1 memory directory, or -1 */
    int memory_tasks;     /* its `tasks` file, or -1 */
    int joins[MAX_JOINS]; /* the `tasks` files of the sandbox's other v1 cgroups */
    size_t join_count;
};

struct cgroup;

int cgroup_init(const struct cgroup_setup *setup);

/* Make the first command's cgroup ahead of time. If this fails, cgroup_acquire tries again. */
void cgroup_prepare(void);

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
 * Give the cgroup back. Processes that are still in it go on, and it is not reused until they are
 * gone.
 */
void cgroup_release(struct cgroup *cgroup);
