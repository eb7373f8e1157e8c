/* Answers sched_getaffinity, sched_setaffinity and sysinfo, and writes /proc/meminfo. */
#include "machine.h"

#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/sysinfo.h>

#include "common/keyed.h"
#include "common/scope.h"
#include "loop.h"

#define REFRESH_INTERVAL (100 * MILLISECOND)
#define MAX_CPUS 8192 /* the most that a kernel can be built for */

/*
 * A set of CPUs. The kernel's masks have this layout on a little-endian machine, which x86-64 and
 * arm64 both are.
 */
struct mask {
    uint8_t bytes[MAX_CPUS / 8];
};

static struct machine_setup machine;
static int memory_cgroup;
static bool is_v1;
static unsigned rotation; /* spreads out the sandboxes that pin to their CPU 0 */
static uint64_t refreshed_at;
static struct {
    unsigned long long total, used, cached, shared; /* in KiB; `used` includes the other two */
} memory;

static bool has(const struct mask *mask, size_t cpu)
{
    return mask->bytes[cpu / 8] >> cpu % 8 & 1;
}

static void add(struct mask *mask, size_t cpu)
{
    mask->bytes[cpu / 8] |= (uint8_t)(1 << cpu % 8);
}

/* Read a thread's real affinity. Return how many bytes the kernel filled, or a negative errno. */
static long read_affinity(pid_t thread, struct mask *mask)
{
    long size = keyed_call(SYS_sched_getaffinity, thread, sizeof *mask, mask);
    TRY(size);
    return size;
}

/* Convert a mask of real CPUs to one of virtual CPUs or, with `to_real`, the other way. */
static struct mask translate(const struct mask *given, bool to_real)
{
    struct mask allowed = {0}, result = {0};
    size_t bits = 8 * (size_t)MAX(0, read_affinity(0, &allowed)), count = 0;
    for (size_t cpu = 0; cpu < bits; cpu++)
        count += has(&allowed, cpu);
    size_t groups = MIN(count, (size_t)machine.cpus), index = 0;
    for (size_t real = 0; real < bits; real++) {
        if (!has(&allowed, real))
            continue;
        size_t first = (index++ + (count > groups ? rotation : 0)) % groups;
        for (size_t virtual = first; virtual < (size_t)machine.cpus; virtual += groups)
            if (has(given, to_real ? virtual : real))
                add(&result, to_real ? real : virtual);
    }
    return result;
}

static pid_t target_of(const struct call *call)
{
    return (pid_t)call->arguments[0] ?: call->thread;
}

void machine_get_affinity(const struct call *call)
{
    struct mask real = {0};
    size_t capacity = (unsigned)call->arguments[1], word = call->is_32_bit ? 4 : 8;
    long size = machine.cpus ? read_affinity(target_of(call), &real) : -1;
    if (size < 0 || capacity % word || 8 * capacity < (size_t)machine.cpus) {
        call_continue(call); /* the kernel then gives the right error */
        return;
    }
    struct mask virtual = translate(&real, false);
    size_t given = MIN(capacity, (size_t)size);
    if (call_write(call, call->arguments[2], &virtual, given) < 0)
        call_continue(call);
    else
        call_return(call, (long)given);
}

static bool is_aethers_thread(pid_t thread)
{
    return syscall(SYS_tgkill, getpid(), thread, 0) == 0;
}

/*
 * Return whether the caller may set a thread's affinity. As in the kernel, it must be the thread's
 * user. Docker gives root no exemption, so neither does this.
 */
static bool may_move(const struct call *call, pid_t thread)
{
    struct call target = *call;
    target.thread = thread;
    if (thread == call->thread)
        return true;
    uid_t user = call_user(call);
    return user != NO_ID && !is_aethers_thread(thread) && call_user(&target) == user;
}

void machine_set_affinity(const struct call *call)
{
    struct mask virtual = {0};
    size_t size = MIN((unsigned)call->arguments[1], sizeof virtual);
    pid_t thread = target_of(call);
    if (!machine.cpus || call_read(call, call->arguments[2], &virtual, size) < 0 ||
        !may_move(call, thread)) {
        call_continue(call);
        return;
    }
    struct mask real = translate(&virtual, true);
    call_return(call,
                keyed_call(SYS_sched_setaffinity, thread, sizeof real, &real) < 0 ? -errno : 0);
}

static void read_text(const char *file, char *text, size_t capacity)
{
    scoped_fd fd = openat(memory_cgroup, file, O_RDONLY | O_CLOEXEC);
    ssize_t size = read(fd, text, capacity - 1);
    text[MAX(size, 0)] = '\0';
}

static unsigned long long kib_after(const char *text, const char *label)
{
    const char *found = strstr(text, label);
    return found ? strtoull(found + strlen(label), NULL, 10) / 1024 : 0;
}

static int write_meminfo(void)
{
    unsigned long long unused = memory.total - memory.used, files = memory.cached - memory.shared;
    unsigned long long anonymous = memory.used - memory.cached;
    const struct {
        const char *name;
        unsigned long long kib;
    } rows[] = {
        {"MemTotal:", memory.total},  {"MemFree:", unused},       {"MemAvailable:", unused + files},
        {"Buffers:", 0},              {"Cached:", memory.cached}, {"SwapCached:", 0},
        {"Active:", anonymous},       {"Inactive:", memory.cached},
        {"Active(anon):", anonymous}, {"Inactive(anon):", memory.shared},
        {"Active(file):", 0},         {"Inactive(file):", files}, {"Unevictable:", 0},
        {"Mlocked:", 0},              {"SwapTotal:", 0},          {"SwapFree:", 0},
        {"Dirty:", 0},                {"Writeback:", 0},          {"AnonPages:", anonymous},
        {"Mapped:", 0},               {"Shmem:", memory.shared},  {"Slab:", 0},
        {"SReclaimable:", 0},         {"SUnreclaim:", 0},         {"KernelStack:", 0},
        {"PageTables:", 0},           {"CommitLimit:", memory.total},
        {"Committed_AS:", anonymous + memory.shared},             {"AnonHugePages:", 0},
        {"Hugepagesize:", 2048},      {"Hugetlb:", 0},
    };
    /* Every line keeps its length, so that the file can be rewritten while it is being read. */
    char text[COUNT(rows) * 64];
    size_t size = 0;
    for (size_t i = 0; i < COUNT(rows); i++)
        size += (size_t)snprintf(text + size, 64, "%-16s%11llu kB\n", rows[i].name, rows[i].kib);
    TRY(pwrite(machine.meminfo, text, size, 0));
    return 0;
}

void machine_refresh(void)
{
    if (!machine.memory_mb || monotonic_ns() - refreshed_at < REFRESH_INTERVAL)
        return;
    char text[4096];
    read_text(is_v1 ? "memory.usage_in_bytes" : "memory.current", text, sizeof text);
    memory.used = MIN(kib_after(text, ""), memory.total);
    read_text("memory.stat", text, sizeof text);
    memory.cached = MIN(kib_after(text, is_v1 ? "\ntotal_cache " : "\nfile "), memory.used);
    memory.shared = MIN(kib_after(text, is_v1 ? "\ntotal_shmem " : "\nshmem "), memory.cached);
    write_meminfo();
    refreshed_at = monotonic_ns();
}

/* The layout of struct sysinfo in a 32-bit program. */
struct sysinfo_32 {
    uint32_t uptime, loads[3], totalram, freeram, sharedram, bufferram, totalswap, freeswap;
    uint16_t procs, padding;
    uint32_t totalhigh, freehigh, mem_unit, reserved[2];
};

static int write_sysinfo(const struct call *call, const struct sysinfo *host)
{
    if (!call->is_32_bit) {
        struct sysinfo own = *host;
        own.totalram = memory.total << 10;
        own.freeram = (memory.total - memory.used) << 10;
        own.sharedram = memory.shared << 10;
        own.bufferram = own.totalswap = own.freeswap = 0;
        return call_write(call, call->arguments[0], &own, sizeof own);
    }
    struct sysinfo_32 own = {
        .uptime = (uint32_t)host->uptime,
        .loads = {(uint32_t)host->loads[0], (uint32_t)host->loads[1], (uint32_t)host->loads[2]},
        .totalram = (uint32_t)(memory.total / 4),
        .freeram = (uint32_t)((memory.total - memory.used) / 4),
        .sharedram = (uint32_t)(memory.shared / 4),
        .procs = host->procs,
        .mem_unit = 4096,
    };
    return call_write(call, call->arguments[0], &own, sizeof own);
}

void machine_sysinfo(const struct call *call)
{
    struct sysinfo host = {0};
    machine_refresh();
    if (machine.memory_mb && keyed_call(SYS_sysinfo, &host) == 0 && write_sysinfo(call, &host) == 0)
        call_return(call, 0);
    else
        call_continue(call);
}

int machine_init(const struct machine_setup *setup, const struct cgroup_setup *cgroups)
{
    machine = *setup;
    is_v1 = cgroups->memory >= 0;
    memory_cgroup = is_v1 ? cgroups->memory : cgroups->commands;
    memory.total = (unsigned long long)machine.memory_mb << 10;
    refreshed_at = monotonic_ns();
    rotation = (unsigned)(refreshed_at / 1000 % MAX_CPUS);
    return machine.memory_mb ? write_meminfo() : 0;
}
