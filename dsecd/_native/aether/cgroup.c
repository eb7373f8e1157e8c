/*
 * Makes, reuses and controls the commands' cgroups.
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
#include <sys/socket.h>
#include <sys/stat.h>

#include "cgroup_tree.h"
#include "clock.h"
#include "common/kernel.h"
#include "common/keyed.h"
#include "common/scope.h"
#include "loop.h"

struct cgroup_tree cgroup_tree;
static int namespace_sockets[2]; /* children send back the namespaces that they make */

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
    cgroup_tree.setup = *given;
    cgroup_tree.has_split_memory = given->memory < 0 && enables_memory(given->commands);
    cgroup_tree.shares_namespace = clock_is_in_guest && is_outside_own_namespace();
    TRY(socketpair(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, namespace_sockets));
    return 0;
}

static int write_control(int directory, const char *file, const char *text)
{
    scoped_fd fd = openat(directory, file, O_WRONLY | O_CLOEXEC);
    TRY(fd);
    return write_all(fd, text, strlen(text));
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
    if (cgroup_tree.shares_namespace)
        write_control(cgroup_tree.setup.commands, "cgroup.freeze", loop_is_paused() ? "1" : "0");
    for (struct cgroup *cgroup = cgroup_tree.first; cgroup; cgroup = cgroup->next)
        cgroup_freeze(cgroup, cgroup->is_frozen);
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
        unlinkat(cgroup_tree.setup.memory, cgroup->name, AT_REMOVEDIR);
    unlinkat(cgroup_tree.setup.commands, cgroup->name, AT_REMOVEDIR);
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
    scoped_fd fd = openat(cgroup_tree.setup.commands, "memory.max", O_RDONLY | O_CLOEXEC);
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
    } while (cgroup_tree.shares_namespace &&
             faccessat(cgroup_tree.setup.commands, cgroup->name, F_OK, 0) == 0);

    /* Only one command at a time may use the sandbox's own memory cgroup. */
    bool memory_taken = false;
    for (const struct cgroup *other = cgroup_tree.first; other; other = other->next)
        memory_taken |= cgroup_tree.setup.memory >= 0 && other->memory < 0;
    cgroup_tree.has_split_memory |= memory_taken;
    int status = 0;
    if (cgroup_tree.setup.memory < 0 && cgroup_tree.first && !cgroup_tree.has_split_memory) {
        status = write_control(cgroup_tree.setup.commands, "cgroup.subtree_control", "+memory");
        cgroup_tree.has_split_memory = status == 0;
    }
    cgroup->began_unsplit = !cgroup_tree.has_split_memory;
    if (status == 0)
        status = make_directory(cgroup_tree.setup.commands, cgroup->name, &cgroup->directory);
    if (status == 0 && memory_taken)
        status = make_directory(cgroup_tree.setup.memory, cgroup->name, &cgroup->memory);
    if (status < 0) {
        destroy(cgroup);
        return status;
    }
    if (loop_is_paused())
        cgroup_freeze(cgroup, false);
    if (cgroup->number > 0)
        cgroup_reset_usage(cgroup);
    cgroup->next = cgroup_tree.first;
    *created = cgroup_tree.first = cgroup;
    return 0;
}

static struct cgroup *find_ready(void)
{
    struct cgroup *cgroup = cgroup_tree.first;
    while (cgroup && cgroup->state != READY)
        cgroup = cgroup->next;
    return cgroup;
}

static void retire(struct cgroup *cgroup)
{
    struct cgroup **link = &cgroup_tree.first;
    while (*link != cgroup)
        link = &(*link)->next;
    *link = cgroup->next;
    cgroup_note_removal(cgroup);
    destroy(cgroup);
}

/*
 * Go through the released cgroups that have emptied, or just `only` if it is given. Keep one of
 * them for the next command, and remove the rest.
 */
static void recycle_emptied(const struct cgroup *only)
{
    for (struct cgroup **link = &cgroup_tree.first, *cgroup; (cgroup = *link);) {
        if (cgroup->state == LINGERING && (!only || cgroup == only) && cgroup_is_empty(cgroup)) {
            if (cgroup->killed || cgroup->has_background || find_ready()) {
                retire(cgroup);
                continue;
            }
            cgroup->state = READY;
            cgroup_reset_usage(cgroup);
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

void cgroup_prepare(void)
{
    struct cgroup *cgroup;
    if (!cgroup_tree.first && !cgroup_tree.shares_namespace)
        create(&cgroup);
}

int cgroup_acquire(struct cgroup **cgroup)
{
    if (!find_ready())
        recycle_emptied(NULL);
    *cgroup = find_ready();
    if (*cgroup && cgroup_tree.shares_namespace && !can_take_a_process(*cgroup)) {
        retire(*cgroup);
        *cgroup = NULL;
    }
    if (!*cgroup)
        PASS(create(cgroup));
    if (cgroup_tree.shares_namespace)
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
        for (struct cgroup *cgroup = cgroup_tree.first; cgroup; cgroup = cgroup->next)
            if (cgroup->number == number && cgroup->namespace < 0)
                cgroup->namespace = take_fd(&fd);
    }
}

void cgroup_release(struct cgroup *cgroup)
{
    if (cgroup->namespace < 0 && !cgroup_tree.shares_namespace)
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
    for (size_t i = 0; i < cgroup_tree.setup.join_count; i++)
        PASS(write_all(cgroup_tree.setup.joins[i], "0", 1));
    if (cgroup->memory >= 0)
        PASS(write_control(cgroup->memory, "tasks", "0"));
    else if (cgroup_tree.setup.memory_tasks >= 0)
        PASS(write_all(cgroup_tree.setup.memory_tasks, "0", 1));
    if (cgroup->must_move)
        PASS(write_control(cgroup->directory, "cgroup.procs", "0"));

    if (cgroup_tree.shares_namespace)
        return 0;
    if (cgroup->namespace >= 0) {
        TRY(keyed_call(SYS_setns, cgroup->namespace, CLONE_NEWCGROUP));
        return 0;
    }
    TRY(keyed_call(SYS_unshare, CLONE_NEWCGROUP));
    send_namespace(cgroup->number);
    return 0;
}
