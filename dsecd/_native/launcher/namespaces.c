/* The actions that make, enter and set up namespaces. */
#include <fcntl.h>
#include <net/if.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "common/kernel.h"
#include "common/keyed.h"
#include "common/scope.h"
#include "plan.h"

/*
 * clone CGROUP: Run the rest of the plan in PID 1 of a new pid namespace. The process is born in
 * its cgroup, since moving there would wait for an RCU grace period. CLONE_PARENT makes it a child
 * of the daemon, which reaps it.
 */
static int do_clone(const union argument *a)
{
    struct clone_arguments arguments = {
        .flags = CLONE_NEWPID | CLONE_PARENT | CLONE_INTO_CGROUP,
        .cgroup = (uint64_t)a[0].fd,
    };
    long pid = keyed_call(SYS_clone3, &arguments, sizeof arguments);
    TRY(pid);
    return (int)pid;
}

/* unshare FLAGS: Enter new namespaces. */
static int do_unshare(const union argument *a)
{
    TRY(keyed_call(SYS_unshare, a[0].number));
    return 0;
}

/* setns FD: Enter the namespace of that descriptor. */
static int do_setns(const union argument *a)
{
    TRY(keyed_call(SYS_setns, a[0].fd, 0));
    return 0;
}

struct userns_creator {
    int proc;
    int self; /* the child's directory in /proc, or a negative errno */
};

/*
 * Make a user namespace, in the child of `userns`. This runs on a borrowed stack, which the
 * sanitiser does not know.
 */
__attribute__((no_sanitize_address)) static int create_userns(void *argument)
{
    struct userns_creator *userns_creator = argument;
    long fd = keyed_call(SYS_unshare, CLONE_NEWUSER);
    if (fd == 0)
        fd = syscall(SYS_openat, userns_creator->proc, "self", O_PATH | O_DIRECTORY | O_CLOEXEC);
    userns_creator->self = fd < 0 ? -errno : (int)fd;
    return 0;
}

/* Write the id maps of the child's user namespace, and open that namespace as `fixed_fd`. */
static int map_ids(int process, int fixed_fd, const char *text)
{
    PASS(process);
    scoped_fd directory = process;
    const char *maps[] = {"uid_map", "gid_map"};
    for (size_t i = 0; i < COUNT(maps); i++) {
        scoped_fd map = openat(directory, maps[i], O_WRONLY | O_CLOEXEC);
        TRY(map);
        PASS(write_all(map, text, strlen(text)));
    }
    return move_fd(fixed_fd, openat(directory, "ns/user", O_RDONLY | O_CLOEXEC));
}

/*
 * userns FD PROC ID_MAP: Make a user namespace without entering it. A child creates it and exits at
 * once. Until that child is reaped, its entry in /proc leads to the namespace.
 */
static int do_userns(const union argument *a)
{
    _Alignas(16) char stack[16 << 10];
    struct userns_creator userns_creator = {.proc = a[1].fd, .self = -ECHILD};
    int flags = CLONE_VM | CLONE_VFORK | CLONE_FILES | SIGCHLD;
    pid_t pid = clone(create_userns, stack + sizeof stack, flags, &userns_creator);
    TRY(pid);
    int status = map_ids(userns_creator.self, a[0].fd, a[2].text);
    TRY(waitpid(pid, NULL, 0));
    return status;
}

/* hostname NAME: Set the host name. */
static int do_hostname(const union argument *a)
{
    TRY(keyed_call(SYS_sethostname, a[0].text, strlen(a[0].text)));
    return 0;
}

/* loopback: Bring the loopback interface up. */
static int do_loopback(const union argument *a)
{
    (void)a;
    scoped_fd fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    TRY(fd);
    struct ifreq request = {.ifr_name = "lo", .ifr_flags = IFF_UP | IFF_LOOPBACK | IFF_RUNNING};
    TRY(ioctl(fd, SIOCSIFFLAGS, &request));
    return 0;
}

const struct action_type namespace_actions[] = {
    {"clone", "s", do_clone},
    {"unshare", "n", do_unshare},
    {"setns", "s", do_setns},
    {"userns", "sst", do_userns},
    {"hostname", "t", do_hostname},
    {"loopback", "", do_loopback},
    {0},
};
