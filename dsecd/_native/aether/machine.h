/*
 * Shows a sandbox a machine of its own size, so that its programs start as many workers, and take
 * as much memory, as its limits can hold.
 *
 * Its CPUs are virtual, and nothing pins it: with N of them, each stands for every Nth real CPU. A
 * thread's real affinity is the union of those that its virtual CPUs stand for. So the kernel keeps
 * the setting and passes it on to children, and aether only translates.
 */
#pragma once

#include "call.h"
#include "cgroup.h"

/* With 0 in these, the sandbox sees the host. */
struct machine_setup {
    int cpus, memory_mb;
    int meminfo; /* the file that is mounted on /proc/meminfo */
};

int machine_init(const struct machine_setup *setup, const struct cgroup_setup *cgroups);

/* Brings /proc/meminfo up to date, unless it has been just now. No timer calls this. */
void machine_refresh(void);

/* Each of these answers the system call that it is named for. */
void machine_get_affinity(const struct call *call);
void machine_set_affinity(const struct call *call);
void machine_sysinfo(const struct call *call);
