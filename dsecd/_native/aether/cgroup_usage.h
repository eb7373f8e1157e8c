/* What the commands' cgroups show: their use of CPU and memory, their waits and their state. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/cpu_wait.h"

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

bool cgroup_is_empty(const struct cgroup *cgroup);
bool cgroup_has_runnable_thread(const struct cgroup *cgroup);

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

/* These two count all the sandbox's processes but those of the command in this cgroup. */
uint64_t cgroup_others_cpu_ns(const struct cgroup *own);
uint64_t cgroup_others_io_wait_ns(const struct cgroup *own);
