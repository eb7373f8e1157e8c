/*
 * Shows a sandbox a machine of its own size, so that its programs start only as many workers, and
 * take only as much memory, as its limits can hold.
 *
 * The sandbox's CPUs are virtual, and nothing pins it: with N of them, each stands for every Nth
 * real CPU. A thread's real affinity is the union of the real CPUs that its virtual ones stand for.
 * So the kernel stores the setting and passes it on to children, and aether only translates.
 */
#pragma once

#include "call.h"
#include "cgroup.h"

/* The size to show. Where a number is 0, the sandbox sees the host's. */
struct machine_setup {
    int cpus, memory_mb;
    int meminfo; /* the file that is mounted on /proc/meminfo */
};

int machine_init(const struct machine_setup *setup, const struct cgroup_setup *cgroups);

/* Bring /proc/meminfo up to date, unless that has just been done. No timer calls this. */
void machine_refresh(void);

/* Each of these answers the system call that it is named for. */
void machine_get_affinity(const struct call *call);
void machine_set_affinity(const struct call *call);
void machine_sysinfo(const struct call *call);
