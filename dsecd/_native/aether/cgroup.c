/*
 * Makes, reuses and reads the commands' cgroups.
 *
 * Each command always has a v2 cgroup. On a host whose controllers are on v1, the command also
 * joins the sandbox's v1 cgroups, and memory and throttling are read from those.
 *
 * Kills for memory are counted for each memory cgroup, and each memory cgroup costs the host's
 * kernel memory for every file system that is mounted anywhere. So commands share the sandbox's
 * memory cgroup for as long as they come one at a time, and get their own only when they overlap.
 */
#include "cgroup.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "clock.h"
#include "common/kernel.h"
#include "common/keyed.h"
#include "common/scope.h"
#include "loop.h"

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

static struct cgroup_setup setup;
static struct cgroup *cgroups;
static uint64_t cpu_of_removed_ns;
static int namespace_sockets[2]; /* children send back the namespaces that they make */
static bool has_split_memory; /* some command has had a memory cgroup of its own */
static bool shares_namespace; /* commands stay in aether's cgroup namespace */

/*
 * Return whether aether's cgroup lies outside the root of its cgroup namespace. That is so in a
 * microVM, where the namespace is rooted at the commands' directory. guest_plan.py says why all
 * commands share it there.
 */
static bool is_outside_own_namespace(void)
{
    char text[64] = "";
    scoped_fd fd = open("/proc/self/cgroup", O_RDONLY | O_CLOEXEC);
    return read(fd, text, sizeof text - 1) > 0 && strstr(text, "0::/../") == text;
}

static bool enables_memory(int directory)
{
    char text[128] = "";
    scoped_fd fd = openat(directory, "cgroup.subtree_control", O_RDONLY | O_CLOEXEC);
    return read(fd, text, sizeof text - 1) > 0 && strstr(text, "memory");
}

int cgroup_init(const struct cgroup_setup *given)
{
    setup = *given;
    has_split_memory = setup.memory < 0 && enables_memory(setup.commands);
    shares_namespace = clock_is_in_guest && is_outside_own_namespace();
    TRY(socketpair(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, namespace_sockets));
    return 0;
}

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

static int write_control(int directory, const char *file, const char *text)
{
    scoped_fd fd = openat(directory, file, O_WRONLY | O_CLOEXEC);
    TRY(fd);
    return write_all(fd, text, strlen(text));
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
    int memory = cgroup->memory >= 0 ? cgroup->memory : setup.memory;
    if (memory >= 0)
        return read_number(memory, "memory.oom_control", "oom_kill ", 0);
    uint64_t kills = 0;
    if (cgroup->began_unsplit)
        kills += read_number(setup.commands, "memory.events.local", "oom_kill ", 0);
    if (has_split_memory)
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
    /* A command that has a copy of the sandbox's limit may meet that copy first. */
    const char *events = shares_namespace ? "memory.events" : "memory.events.local";
    /*
     * A pressure file's last total is that of "full": work waited, and nothing else in the cgroup
     * ran.
     */
    return (struct stalls){
        .command_cpu = 1000 * read_number(cgroup->directory, "cpu.pressure", "total=", 0),
        .command_memory = 1000 * read_number(cgroup->directory, "memory.pressure", "total=", 0),
        .sandbox_cpu = 1000 * read_number(setup.commands, "cpu.pressure", "total=", 0),
        .throttled =
            setup.memory >= 0
                ? read_number(AT_FDCWD, "/sys/fs/cgroup/cpu/cpu.stat", "throttled_time ", 0)
                : 1000 * read_number(setup.commands, "cpu.stat", "throttled_usec ", 0),
        .at_memory_limit = setup.memory >= 0
                               ? read_number(setup.memory, "memory.failcnt", NULL, 0) +
                                     read_number(setup.memory, "memory.memsw.failcnt", NULL, 0)
                               : read_number(setup.commands, events, "max ", 0),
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
    for (const struct cgroup *cgroup = cgroups; cgroup; cgroup = cgroup->next)
        total += used_cpu_ns(cgroup);
    return total;
}

uint64_t cgroup_sandbox_io_wait_ns(void)
{
    /* The first total is that of "some": at least one process waited. */
    char text[512] = {0};
    scoped_fd fd = openat(setup.commands, "io.pressure", O_RDONLY | O_CLOEXEC);
    const char *total = read(fd, text, sizeof text - 1) > 0 ? strstr(text, "total=") : NULL;
    return total ? 1000 * strtoull(total + strlen("total="), NULL, 10) : CGROUP_UNKNOWN;
}

struct cgroup_usage cgroup_usage(struct cgroup *cgroup)
{
    struct cgroup_usage before = cgroup->before, now = cgroup->before = totals(cgroup);
    struct cgroup_usage usage = {
        .cpu_ns = excess(now.cpu_ns, before.cpu_ns), /* each is a difference itself */
        .oom_kills = now.oom_kills - before.oom_kills,
        .rules_out_kills = setup.memory >= 0 && !has_split_memory && !now.oom_kills,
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

/* Call `act(pid, with)` for each process in the cgroup but `shell`, and count them. */
static size_t each_other(const struct cgroup *cgroup, pid_t shell, void (*act)(pid_t, int),
                         int with)
{
    scoped_fd fd = openat(cgroup->directory, "cgroup.procs", O_RDONLY | O_CLOEXEC);
    char text[4096];
    size_t count = 0;
    pid_t pid = 0;
    /* The count is bounded, since processes can be born as fast as they are listed. */
    for (ssize_t size; count < 1 << 16 && (size = read(fd, text, sizeof text)) > 0;)
        for (ssize_t i = 0; i < size; i++) {
            if (text[i] != '\n') {
                pid = pid * 10 + (text[i] - '0');
                continue;
            }
            if (pid > 1 && pid != shell) {
                act(pid, with);
                count++;
            }
            pid = 0;
        }
    return count;
}

static void send_signal(pid_t pid, int number)
{
    kill(pid, number);
}

size_t cgroup_signal_others(const struct cgroup *cgroup, pid_t shell, int number)
{
    return each_other(cgroup, shell, send_signal, number);
}

static void move(pid_t pid, int procs)
{
    dprintf(procs, "%d", pid);
}

size_t cgroup_move_to_background(struct cgroup *cgroup, pid_t shell)
{
    cgroup->has_background |= mkdirat(cgroup->directory, BACKGROUND, 0755) == 0;
    scoped_fd procs = openat(cgroup->directory, BACKGROUND "/cgroup.procs", O_WRONLY | O_CLOEXEC);
    return each_other(cgroup, shell, move, procs);
}

int cgroup_freeze(struct cgroup *cgroup, bool frozen)
{
    cgroup->is_frozen = frozen;
    return write_control(cgroup->directory, "cgroup.freeze",
                         frozen || loop_is_paused() ? "1" : "0");
}

void cgroup_follow_pause(void)
{
    /*
     * In a shared namespace, programs make cgroups beside the commands' own, as a container engine
     * does. Freezing the parent reaches those too, and thawing it leaves frozen the ones that a
     * program froze itself. aether and its threads are outside the parent.
     */
    if (shares_namespace)
        write_control(setup.commands, "cgroup.freeze", loop_is_paused() ? "1" : "0");
    for (struct cgroup *cgroup = cgroups; cgroup; cgroup = cgroup->next)
        cgroup_freeze(cgroup, cgroup->is_frozen);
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

int cgroup_kill(struct cgroup *cgroup)
{
    cgroup->killed = true;
    return write_control(cgroup->directory, "cgroup.kill", "1");
}

static void destroy(struct cgroup *cgroup)
{
    if (cgroup->has_background)
        unlinkat(cgroup->directory, BACKGROUND, AT_REMOVEDIR);
    if (cgroup->memory >= 0)
        unlinkat(setup.memory, cgroup->name, AT_REMOVEDIR);
    unlinkat(setup.commands, cgroup->name, AT_REMOVEDIR);
    close_fd(&cgroup->directory);
    close_fd(&cgroup->memory);
    close_fd(&cgroup->namespace);
    free(cgroup);
}

static int make_directory(int parent, const char *name, int *directory)
{
    TRY(mkdirat(parent, name, 0755));
    TRY(*directory = openat(parent, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    return 0;
}

/*
 * Copy the sandbox's memory limit to a command's cgroup. Runtimes such as Java's and Node's read
 * the limit of the cgroup that /proc/self/cgroup names, and of none above it. The sandbox's limit
 * holds without the copy, so a failure is ignored.
 */
static void copy_memory_limit(const struct cgroup *cgroup)
{
    char limit[32] = "";
    scoped_fd fd = openat(setup.commands, "memory.max", O_RDONLY | O_CLOEXEC);
    if (read(fd, limit, sizeof limit - 1) > 0)
        write_control(cgroup->directory, "memory.max", limit);
}

static int create(struct cgroup **created)
{
    static unsigned count;
    struct cgroup *cgroup = reallocate(NULL, sizeof *cgroup);
    *cgroup = (struct cgroup){.directory = -1, .memory = -1, .namespace = -1};
    do { /* in a shared namespace, a program may have taken the name */
        cgroup->number = count++;
        snprintf(cgroup->name, sizeof cgroup->name, "c%u", cgroup->number);
    } while (shares_namespace && faccessat(setup.commands, cgroup->name, F_OK, 0) == 0);

    /* Only one command at a time may use the sandbox's own memory cgroup. */
    bool memory_taken = false;
    for (const struct cgroup *other = cgroups; other; other = other->next)
        memory_taken |= setup.memory >= 0 && other->memory < 0;
    has_split_memory |= memory_taken;
    int status = 0;
    if (setup.memory < 0 && cgroups && !has_split_memory) {
        status = write_control(setup.commands, "cgroup.subtree_control", "+memory");
        has_split_memory = status == 0;
    }
    cgroup->began_unsplit = !has_split_memory;
    if (status == 0)
        status = make_directory(setup.commands, cgroup->name, &cgroup->directory);
    if (status == 0 && memory_taken)
        status = make_directory(setup.memory, cgroup->name, &cgroup->memory);
    if (status < 0) {
        destroy(cgroup);
        return status;
    }
    if (loop_is_paused())
        cgroup_freeze(cgroup, false);
    if (cgroup->number > 0)
        cgroup->before = totals(cgroup);
    cgroup->next = cgroups;
    *created = cgroups = cgroup;
    return 0;
}

static struct cgroup *find_ready(void)
{
    struct cgroup *cgroup = cgroups;
    while (cgroup && cgroup->state != READY)
        cgroup = cgroup->next;
    return cgroup;
}

static void retire(struct cgroup *cgroup)
{
    struct cgroup **link = &cgroups;
    while (*link != cgroup)
        link = &(*link)->next;
    *link = cgroup->next;
    cpu_of_removed_ns += used_cpu_ns(cgroup);
    destroy(cgroup);
}

/*
 * Go through the released cgroups that have emptied, or just `only` if it is given. Keep one of
 * them for the next command, and remove the rest.
 */
static void recycle_emptied(const struct cgroup *only)
{
    for (struct cgroup **link = &cgroups, *cgroup; (cgroup = *link);) {
        if (cgroup->state == LINGERING && (!only || cgroup == only) && cgroup_is_empty(cgroup)) {
            if (cgroup->killed || cgroup->has_background || find_ready()) {
                retire(cgroup);
                continue;
            }
            cgroup->state = READY;
            cgroup->before = totals(cgroup);
        }
        link = &cgroup->next;
    }
}

/*
 * Return whether a process can still be put in the cgroup. In a shared namespace, programs can
 * reach the commands' cgroups. They may have removed this one, or enabled controllers for its
 * children as a container engine does, after which the kernel allows no process in it.
 */
static bool can_take_a_process(const struct cgroup *cgroup)
{
    char letter;
    scoped_fd fd = openat(cgroup->directory, "cgroup.subtree_control", O_RDONLY | O_CLOEXEC);
    return fd >= 0 && read(fd, &letter, 1) == 0;
}

int cgroup_acquire(struct cgroup **cgroup)
{
    if (!find_ready())
        recycle_emptied(NULL);
    *cgroup = find_ready();
    if (*cgroup && shares_namespace && !can_take_a_process(*cgroup)) {
        retire(*cgroup);
        *cgroup = NULL;
    }
    if (!*cgroup)
        PASS(create(cgroup));
    if (shares_namespace)
        copy_memory_limit(*cgroup);
    (*cgroup)->state = BUSY;
    return 0;
}

union one_descriptor {
    struct cmsghdr header;
    char space[CMSG_SPACE(sizeof(int))];
};

/*
 * Send the calling child's new cgroup namespace to aether, so that later commands in the same
 * cgroup can enter it and need not make another.
 */
static void send_namespace(unsigned number)
{
    scoped_fd fd = open("/proc/self/ns/cgroup", O_RDONLY | O_CLOEXEC);
    union one_descriptor control = {.space = {0}};
    control.header.cmsg_len = CMSG_LEN(sizeof fd);
    control.header.cmsg_level = SOL_SOCKET;
    control.header.cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
    struct msghdr message = {.msg_iov = &(struct iovec){&number, sizeof number}, .msg_iovlen = 1,
                             .msg_control = &control, .msg_controllen = sizeof control};
    sendmsg(namespace_sockets[1], &message, 0); /* if this fails, the next command makes another */
}

/* Receive the namespaces that children have sent, and store each with its cgroup. */
static void collect_namespaces(void)
{
    for (;;) {
        unsigned number;
        union one_descriptor control;
        struct msghdr message = {.msg_iov = &(struct iovec){&number, sizeof number},
                                 .msg_iovlen = 1,
                                 .msg_control = &control,
                                 .msg_controllen = sizeof control};
        if (recvmsg(namespace_sockets[0], &message, MSG_CMSG_CLOEXEC) < 0)
            return;
        scoped_fd fd = -1;
        if (CMSG_FIRSTHDR(&message))
            memcpy(&fd, CMSG_DATA(&control.header), sizeof fd);
        for (struct cgroup *cgroup = cgroups; cgroup; cgroup = cgroup->next)
            if (cgroup->number == number && cgroup->namespace < 0)
                cgroup->namespace = take_fd(&fd);
    }
}

void cgroup_release(struct cgroup *cgroup)
{
    if (cgroup->namespace < 0 && !shares_namespace)
        collect_namespaces();
    cgroup->counts_stalls = false;
    cgroup->state = LINGERING;
    recycle_emptied(cgroup);
}

pid_t cgroup_fork(struct cgroup *cgroup)
{
    struct clone_arguments arguments = {
        .flags = CLONE_INTO_CGROUP,
        .exit_signal = SIGCHLD,
        .cgroup = (uint64_t)cgroup->directory,
    };
    cgroup->must_move = false;
    long pid = keyed_call(SYS_clone3, &arguments, sizeof arguments);
    if (pid < 0 && (errno == EAGAIN || errno == ENOMEM)) {
        /* The sandbox is at its own limit. That stops a clone into the cgroup, but not a move. */
        cgroup->must_move = true;
        arguments = (struct clone_arguments){.exit_signal = SIGCHLD};
        pid = keyed_call(SYS_clone3, &arguments, sizeof arguments);
    }
    return (pid_t)pid;
}

int cgroup_enter(const struct cgroup *cgroup)
{
    /* A thread that moves itself, by writing "0" to `tasks`, waits for no RCU grace period. */
    for (size_t i = 0; i < setup.join_count; i++)
        PASS(write_all(setup.joins[i], "0", 1));
    if (cgroup->memory >= 0)
        PASS(write_control(cgroup->memory, "tasks", "0"));
    else if (setup.memory_tasks >= 0)
        PASS(write_all(setup.memory_tasks, "0", 1));
    if (cgroup->must_move)
        PASS(write_control(cgroup->directory, "cgroup.procs", "0"));

    if (shares_namespace)
        return 0;
    if (cgroup->namespace >= 0) {
        TRY(keyed_call(SYS_setns, cgroup->namespace, CLONE_NEWCGROUP));
        return 0;
    }
    TRY(keyed_call(SYS_unshare, CLONE_NEWCGROUP));
    send_namespace(cgroup->number);
    return 0;
}
