/* Reads what the commands' cgroups have used, and what they have waited for. */
#include "cgroup_usage.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "cgroup_tree.h"
#include "clock.h"
#include "common/scope.h"

static uint64_t cpu_of_removed_ns;

/*
 * Return the number after the last `label` in a file or, with no label, the file's first number.
 * Return `otherwise` if there is none.
 */
static uint64_t read_number(int directory, const char *file, const char *label, uint64_t otherwise)
{
    char text[512];
    scoped_fd fd = openat(directory, file, O_RDONLY | O_CLOEXEC);
    ssize_t size = fd < 0 ? -1 : read(fd, text, sizeof text - 1);
    text[size < 0 ? 0 : size] = '\0';
    if (!label)
        return size > 0 ? strtoull(text, NULL, 10) : otherwise;
    const char *last = NULL;
    for (const char *found = text; (found = strstr(found, label)); found++)
        last = found;
    return last ? strtoull(last + strlen(label), NULL, 10) : otherwise;
}

static uint64_t used_cpu_ns(const struct cgroup *cgroup)
{
    return 1000 * read_number(cgroup->directory, "cpu.stat", "usage_usec ", 0);
}

uint64_t cgroup_command_cpu_ns(const struct cgroup *cgroup)
{
    uint64_t background =
        cgroup->has_background
            ? read_number(cgroup->directory, BACKGROUND "/cpu.stat", "usage_usec ", 0)
            : 0;
    return used_cpu_ns(cgroup) - 1000 * background;
}

static uint64_t oom_kills(const struct cgroup *cgroup)
{
    int memory = cgroup->memory >= 0 ? cgroup->memory : cgroup_tree.setup.memory;
    if (memory >= 0)
        return read_number(memory, "memory.oom_control", "oom_kill ", 0);
    uint64_t kills = 0;
    if (cgroup->began_unsplit)
        kills += read_number(cgroup_tree.setup.commands, "memory.events.local", "oom_kill ", 0);
    if (cgroup_tree.has_split_memory)
        kills += read_number(cgroup->directory, "memory.events", "oom_kill ", 0);
    return kills;
}

static struct cgroup_usage totals(const struct cgroup *cgroup)
{
    return (struct cgroup_usage){
        .cpu_ns = cgroup_command_cpu_ns(cgroup),
        .oom_kills = oom_kills(cgroup),
    };
}

static struct stalls read_stalls(const struct cgroup *cgroup)
{
    int commands = cgroup_tree.setup.commands, memory = cgroup_tree.setup.memory;
    /* A command that has a copy of the sandbox's limit may meet that copy first. */
    const char *events = cgroup_tree.shares_namespace ? "memory.events" : "memory.events.local";
    /*
     * A pressure file's last total is that of "full": work waited, and nothing else in the cgroup
     * ran.
     */
    return (struct stalls){
        .command_cpu = 1000 * read_number(cgroup->directory, "cpu.pressure", "total=", 0),
        .command_memory = 1000 * read_number(cgroup->directory, "memory.pressure", "total=", 0),
        .sandbox_cpu = 1000 * read_number(commands, "cpu.pressure", "total=", 0),
        .throttled =
            memory >= 0 ? read_number(AT_FDCWD, "/sys/fs/cgroup/cpu/cpu.stat", "throttled_time ", 0)
                        : 1000 * read_number(commands, "cpu.stat", "throttled_usec ", 0),
        .at_memory_limit = memory >= 0 ? read_number(memory, "memory.failcnt", NULL, 0) +
                                             read_number(memory, "memory.memsw.failcnt", NULL, 0)
                                       : read_number(commands, events, "max ", 0),
    };
}

/* Subtract, but stop at 0. */
static uint64_t excess(uint64_t amount, uint64_t over)
{
    return amount - MIN(amount, over);
}

/*
 * Return how long the command waited for CPUs between two readings, leaving out the waits that the
 * sandbox's own processes or its own limit caused.
 */
static uint64_t stalled_by_others(struct stalls first, struct stalls last)
{
    uint64_t by_others = excess(excess(last.sandbox_cpu, first.sandbox_cpu),
                                excess(last.throttled, first.throttled));
    return MIN(excess(last.command_cpu, first.command_cpu), by_others);
}

uint64_t cgroup_sample_cpu_wait(struct cgroup *cgroup, struct cpu_wait *wait, uint64_t cpu_ns)
{
    struct stalls stalls = read_stalls(cgroup);
    struct cpu_sample sample = {now_ns(), stalls.command_cpu, cpu_ns, stalls.throttled};
    if (!cgroup->counts_stalls) {
        cgroup->counts_stalls = true;
        cgroup->stalls_before = stalls;
        cgroup->stalled_ns = 0;
        wait->last = sample;
        return 0;
    }
    scoped_fd proc = open("/proc", O_PATH | O_DIRECTORY | O_CLOEXEC);
    cpu_wait_add(wait, sample, proc, cgroup->directory);
    return cgroup->stalled_ns = cpu_wait_ns(wait, stalled_by_others(cgroup->stalls_before, stalls));
}

uint64_t cgroup_sandbox_cpu_ns(void)
{
    /* On v1 the parent cgroup holds aether too, so the commands' cgroups are added up. */
    uint64_t total = cpu_of_removed_ns;
    for (const struct cgroup *cgroup = cgroup_tree.first; cgroup; cgroup = cgroup->next)
        total += used_cpu_ns(cgroup);
    return total;
}

uint64_t cgroup_others_cpu_ns(const struct cgroup *own)
{
    uint64_t total = cpu_of_removed_ns;
    for (const struct cgroup *cgroup = cgroup_tree.first; cgroup; cgroup = cgroup->next)
        if (cgroup != own)
            total += used_cpu_ns(cgroup);
    if (own->has_background)
        total += 1000 * read_number(own->directory, BACKGROUND "/cpu.stat", "usage_usec ", 0);
    return total;
}

static uint64_t io_wait_ns(int directory, const char *file)
{
    /* The first total is that of "some": at least one process waited. */
    char text[512] = {0};
    scoped_fd fd = openat(directory, file, O_RDONLY | O_CLOEXEC);
    const char *total = read(fd, text, sizeof text - 1) > 0 ? strstr(text, "total=") : NULL;
    return total ? 1000 * strtoull(total + strlen("total="), NULL, 10) : CGROUP_UNKNOWN;
}

uint64_t cgroup_sandbox_io_wait_ns(void)
{
    return io_wait_ns(cgroup_tree.setup.commands, "io.pressure");
}

uint64_t cgroup_others_io_wait_ns(const struct cgroup *own)
{
    uint64_t total = 0;
    for (const struct cgroup *cgroup = cgroup_tree.first; cgroup; cgroup = cgroup->next) {
        if (cgroup == own && !own->has_background)
            continue;
        const char *file = cgroup == own ? BACKGROUND "/io.pressure" : "io.pressure";
        uint64_t waited = io_wait_ns(cgroup->directory, file);
        if (waited != CGROUP_UNKNOWN)
            total += waited;
        else if (!cgroup_is_empty(cgroup))
            return CGROUP_UNKNOWN;
    }
    return total;
}

struct cgroup_usage cgroup_usage(struct cgroup *cgroup)
{
    struct cgroup_usage before = cgroup->before, now = cgroup->before = totals(cgroup);
    struct cgroup_usage usage = {
        .cpu_ns = excess(now.cpu_ns, before.cpu_ns), /* each is a difference itself */
        .oom_kills = now.oom_kills - before.oom_kills,
        .rules_out_kills =
            cgroup_tree.setup.memory >= 0 && !cgroup_tree.has_split_memory && !now.oom_kills,
    };
    if (cgroup->counts_stalls) {
        struct stalls first = cgroup->stalls_before, last = read_stalls(cgroup);
        usage.stalled_ns = MAX(cgroup->stalled_ns, stalled_by_others(first, last));
        if (last.at_memory_limit == first.at_memory_limit)
            usage.memory_stalled_ns = excess(last.command_memory, first.command_memory);
    }
    cgroup->counts_stalls = false;
    return usage;
}

void cgroup_reset_usage(struct cgroup *cgroup)
{
    cgroup->before = totals(cgroup);
}

void cgroup_note_removal(const struct cgroup *cgroup)
{
    cpu_of_removed_ns += used_cpu_ns(cgroup);
}

bool cgroup_is_empty(const struct cgroup *cgroup)
{
    return !read_number(cgroup->directory, "cgroup.events", "populated ", 1);
}

bool cgroup_has_runnable_thread(const struct cgroup *cgroup)
{
    scoped_fd proc = open("/proc", O_PATH | O_DIRECTORY | O_CLOEXEC);
    return has_runnable_thread(proc, cgroup->directory);
}
