/*
 * Estimates how long a cgroup's program has waited for a CPU, from samples.
 *
 * The kernel's pressure stall information (PSI) is not enough by itself. It is an average over the
 * CPUs that the program has been on since the last reading, so a program that moves between two
 * CPUs seems to wait half as long as it did. Whenever that figure rises, we therefore also check
 * whether a thread is runnable. The share of samples with a runnable thread estimates the share of
 * the time in which the program wanted a CPU. That time, less the CPU time that it got, is its
 * wait.
 */
#pragma once

#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "common/scope.h"

#define CPU_WAIT_INTERVAL_NS 40000000ULL /* the sampling interval under CPU pressure */
/* The same samples look for stalls of a second, so they cannot be further apart than this. */
#define CPU_WAIT_LONGEST_INTERVAL_NS 500000000ULL
#define CPU_WAIT_RUN_PER_SAMPLE_NS 4000000ULL /* about ten times what a sample costs */
#define CPU_WAIT_MAX_DEBT_NS 250000000LL /* throttling is accounted in lumps of up to 0.1 s */

/* One reading of a cgroup's counters. Each is a total since any fixed moment. */
struct cpu_sample {
    uint64_t wall_ns, pressure_ns;
    /* CPU time of the whole sandbox: waiting for its own processes does not count. */
    uint64_t used_ns;
    uint64_t throttled_ns; /* time in which the sandbox's own CPU limit held it back */
};

/* The running estimate. It starts zeroed. */
struct cpu_wait {
    struct cpu_sample last;
    int64_t balance_ns; /* CPU time wanted and not got; single samples err either way */
    bool is_under_pressure;
    uint64_t interval_ns; /* the mean time until the next sample, while under pressure */
};

/*
 * Return whether one of the cgroup's first few hundred threads is runnable. `proc` is a descriptor
 * of the /proc of the caller's pid namespace.
 */
static inline bool has_runnable_thread(int proc, int cgroup)
{
    char ids[2048] = {0}, *next = ids;
    scoped_fd list = openat(cgroup, "cgroup.threads", O_RDONLY | O_CLOEXEC);
    if (read(list, ids, sizeof ids - 1) <= 0)
        return false;
    for (long id; (id = strtol(next, &next, 10)) > 0;) {
        char path[32], status[160] = {0};
        snprintf(path, sizeof path, "%ld/status", id);
        scoped_fd fd = openat(proc, path, O_RDONLY | O_CLOEXEC);
        if (read(fd, status, sizeof status - 1) > 0 && strstr(status, "\nState:\tR"))
            return true;
    }
    return false;
}

/*
 * Return how long to wait between samples, given the last interval's figures.
 *
 * Sampling takes CPU time too. If hundreds of waiting programs were all sampled at the full rate,
 * it would take all that there is, and keep them waiting for ever. So a program that gets very
 * little of the time that it wants is sampled ever less often.
 */
static inline uint64_t cpu_wait_interval(uint64_t last_ns, uint64_t used_ns, uint64_t waited_ns)
{
    uint64_t wanted_per_used = (used_ns + waited_ns) / MAX(used_ns, 1);
    uint64_t affordable_ns = MIN(wanted_per_used, 1000) * CPU_WAIT_RUN_PER_SAMPLE_NS;
    return MAX(MIN(affordable_ns, 2 * last_ns), CPU_WAIT_INTERVAL_NS);
}

/* Update the estimate with a new sample. `wait->last` must hold an earlier one. */
static inline void cpu_wait_add(struct cpu_wait *wait, struct cpu_sample now, int proc, int cgroup)
{
    uint64_t interval = now.wall_ns - wait->last.wall_ns, used = now.used_ns - wait->last.used_ns;
    uint64_t waited = now.pressure_ns - wait->last.pressure_ns;
    wait->is_under_pressure = waited > interval / 50;
    wait->interval_ns = cpu_wait_interval(interval, used, waited);
    if (wait->is_under_pressure) {
        uint64_t wanted = used >= interval || has_runnable_thread(proc, cgroup) ? interval : 0;
        if (interval > 2 * CPU_WAIT_INTERVAL_NS) /* too long for one look to deny a known wait */
            wanted = MAX(wanted, MIN(waited, interval));
        wait->balance_ns += (int64_t)wanted - (int64_t)(used < interval ? used : interval);
        wait->balance_ns -= (int64_t)(now.throttled_ns - wait->last.throttled_ns);
        /* Throttling is summed over CPUs, and a parallel phase must not cancel later waits. */
        if (wait->balance_ns < -CPU_WAIT_MAX_DEBT_NS)
            wait->balance_ns = -CPU_WAIT_MAX_DEBT_NS;
    }
    wait->last = now;
}

/* Return the estimate, or the kernel's figure for the same period if that is higher. */
static inline uint64_t cpu_wait_ns(const struct cpu_wait *wait, uint64_t by_pressure_ns)
{
    return wait->balance_ns > (int64_t)by_pressure_ns ? (uint64_t)wait->balance_ns : by_pressure_ns;
}

/*
 * Return the delay until the next sample. It is jittered, so that no program can arrange to be
 * runnable only when it is sampled.
 */
static inline uint64_t cpu_wait_next_interval(const struct cpu_wait *wait, uint64_t now_ns)
{
    uint64_t mean_ns = MAX(wait->interval_ns, CPU_WAIT_INTERVAL_NS);
    return MIN(mean_ns / 2 + now_ns * 2654435761U % mean_ns, CPU_WAIT_LONGEST_INTERVAL_NS);
}
