/* The state that cgroup.c and cgroup_usage.c share. No other file includes this. */
#pragma once

#include "cgroup.h"
#include "cgroup_usage.h"

#define BACKGROUND "background"

struct stalls {
    uint64_t command_cpu, command_memory, sandbox_cpu, throttled, at_memory_limit;
};

struct cgroup {
    struct cgroup *next;
    unsigned number;
    char name[16];
    int directory;
    int memory;    /* its own v1 memory cgroup, or -1 if it has the sandbox's to itself */
    int namespace; /* the cgroup namespace that its first command made, or -1 */
    enum { READY, BUSY, LINGERING } state;
    bool began_unsplit; /* on v2, it was made while it had no memory controller of its own */
    bool killed;  /* some kernels kill whatever is later cloned into a killed cgroup */
    bool must_move; /* the child could not be cloned into it, and has to move there */
    bool has_background, is_frozen, counts_stalls;
    struct cgroup_usage before;
    struct stalls stalls_before;
    uint64_t stalled_ns; /* the wait for a CPU, as of the last sample */
};

struct cgroup_tree {
    struct cgroup_setup setup;
    struct cgroup *first;
    bool has_split_memory; /* some command has had a memory cgroup of its own */
    bool shares_namespace; /* commands stay in aether's cgroup namespace */
};

extern struct cgroup_tree cgroup_tree;

/* Have cgroup_usage count from now on. */
void cgroup_reset_usage(struct cgroup *cgroup);

/* Keep the CPU time of a cgroup that is about to be removed in the sandbox's total. */
void cgroup_note_removal(const struct cgroup *cgroup);
