/* Makes the namespaces and mounts of each call's jail, and runs its PID 1. */
#include "jail.h"

#include <fcntl.h>
#include <linux/mount.h>
#include <net/if.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/msg.h>
#include <sys/prctl.h>
#include <sys/sem.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "common/kernel.h"
#include "common/keyed.h"
#include "common/scope.h"
#include "machine.h"

#define TERMINAL_OPTIONS "newinstance,ptmxmode=666,mode=620,gid=5,max=64"
#define EMPTY_DIRECTORY "/dev/mqueue"

int jail_namespaces[NAMESPACE_COUNT] = {-1, -1, -1, -1};

static char **masked;
static int own_proc, base_mounts, init_result;
static pid_t init_pid;
static bool has_var_tmp;

/*
 * Whatever a call can leave behind in a network namespace shows in these files of /proc. The host
 * may lack those of IPv6.
 */
static struct net_file {
    const char *path;
    int fd;
    ssize_t size;
    char initial[8 << 10];
} net_files[] = {
    {.path = "net/dev", .fd = -1}, {.path = "net/snmp", .fd = -1},
    {.path = "net/snmp6", .fd = -1}, {.path = "net/ip6_flowlabel", .fd = -1},
};

static int bind_on(const char *source, const char *target)
{
    TRY(keyed_call(SYS_mount, source, target, NULL, MS_BIND, NULL));
    return 0;
}

static int mount_scratch(void)
{
    TRY(keyed_call(SYS_mount, "tmpfs", "/tmp", "tmpfs", MS_NOSUID | MS_NODEV, NULL));
    PASS(bind_on("/tmp", "/dev/shm"));
    if (has_var_tmp)
        TRY(keyed_call(SYS_mount, "tmpfs", "/var/tmp", "tmpfs", MS_NOSUID | MS_NODEV, NULL));
    TRY(keyed_call(SYS_mount, "devpts", "/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC,
                   TERMINAL_OPTIONS));
    TRY(mkdir(WORK_DIRECTORY, 0755));
    TRY(chdir(WORK_DIRECTORY));
    return 0;
}

/*
 * Cover the masked paths, and show the call's machine. A path that ends in a slash is a directory.
 */
static int mask_proc(void)
{
    for (char **path = masked; *path; path++)
        PASS(bind_on((*path)[strlen(*path) - 1] == '/' ? EMPTY_DIRECTORY : "/dev/null", *path));
    PASS(bind_on(MACHINE_DIRECTORY "/meminfo", "/proc/meminfo"));
    return bind_on(MACHINE_DIRECTORY "/cpuinfo", "/proc/cpuinfo");
}

static int open_namespace(int kind, const char *path)
{
    close_fd(&jail_namespaces[kind]);
    TRY(jail_namespaces[kind] = openat(own_proc, path, O_RDONLY | O_CLOEXEC));
    return 0;
}

static bool is_network_as_new(void)
{
    char now[sizeof net_files->initial];
    for (const struct net_file *each = net_files; each < net_files + COUNT(net_files); each++)
        if (each->fd >= 0 && (pread(each->fd, now, sizeof now, 0) != each->size ||
                              memcmp(now, each->initial, (size_t)each->size)))
            return false;
    return net_files->fd >= 0;
}

/*
 * Enter a new network namespace if the current one has been used. It costs more than the other
 * namespaces together, so an unused one serves the next call too.
 */
static int renew_network(void)
{
    if (is_network_as_new())
        return 0;
    TRY(keyed_call(SYS_unshare, CLONE_NEWNET));
    scoped_fd fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    TRY(fd);
    struct ifreq up = {.ifr_name = "lo", .ifr_flags = IFF_UP | IFF_LOOPBACK | IFF_RUNNING};
    TRY(ioctl(fd, SIOCSIFFLAGS, &up));
    for (struct net_file *each = net_files; each < net_files + COUNT(net_files); each++) {
        close_fd(&each->fd);
        if ((each->fd = openat(own_proc, each->path, O_RDONLY | O_CLOEXEC)) >= 0)
            TRY(each->size = read(each->fd, each->initial, sizeof each->initial));
    }
    return open_namespace(NETWORK_NAMESPACE, "ns/net");
}

int jail_init(char **masks)
{
    masked = masks;
    /* The image's links may lead anywhere, so only a real directory gets a mount. */
    scoped_fd var_tmp = open_resolving(AT_FDCWD, "/var/tmp", O_PATH | O_DIRECTORY | O_CLOEXEC, 0,
                                       RESOLVE_NO_SYMLINKS);
    has_var_tmp = var_tmp >= 0;
    TRY(init_result = eventfd(0, EFD_CLOEXEC));
    TRY(own_proc = open("/proc/self", O_PATH | O_DIRECTORY | O_CLOEXEC));
    /*
     * The kernel lets a user namespace mount a /proc only where one is fully visible already. So
     * ours has no masks, and each jail covers it. No program is ever in this first namespace.
     */
    TRY(keyed_call(SYS_unshare, CLONE_NEWNS));
    PASS(machine_mount());
    TRY(base_mounts = openat(own_proc, "ns/mnt", O_RDONLY | O_CLOEXEC));
    TRY(keyed_call(SYS_unshare, CLONE_NEWNS | CLONE_NEWIPC));
    PASS(renew_network());
    PASS(mount_scratch());
    return mask_proc();
}

/*
 * Act as PID 1 of a jail, so that the call is an ordinary process, which signals can end. This
 * shares our memory and descriptors, and runs on a borrowed stack, which the sanitiser does not
 * know. It sends back a descriptor of its pid namespace, or an errno in the upper half.
 */
__attribute__((no_sanitize_address)) static int be_init(void *unused)
{
    (void)unused;
    static const uintptr_t reap_at_once[4] = {(uintptr_t)SIG_IGN};
    static uint64_t outcome;
    syscall(SYS_rt_sigaction, SIGCHLD, reap_at_once, NULL, sizeof(uint64_t));
    /*
     * The executor cannot finish dying while one of its threads waits for a lock that the call
     * holds.
     */
    syscall(SYS_prctl, PR_SET_PDEATHSIG, SIGKILL);
    long fd =
        keyed_call(SYS_mount, "proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL);
    if (fd == 0)
        fd = syscall(SYS_openat, AT_FDCWD, "/proc/self/ns/pid", O_RDONLY | O_CLOEXEC);
    outcome = fd < 0 ? (uint64_t)errno << 32 : (uint64_t)fd;
    syscall(SYS_write, init_result, &outcome, sizeof outcome);
    for (;;)
        syscall(SYS_ppoll, NULL, 0, NULL, NULL, 0);
    return 0;
}

/*
 * Remove the System V IPC objects that a call has left. The kernel would free them only later, and
 * until then they would count against the next call.
 */
static void empty_ipc(void)
{
    union {
        struct shmid_ds memory;
        struct msqid_ds queue;
        struct semid_ds semaphores;
    } found;
    for (int i = shmctl(0, SHM_INFO, &found.memory); i >= 0; i--)
        shmctl(shmctl(i, SHM_STAT_ANY, &found.memory), IPC_RMID, NULL);
    for (int i = msgctl(0, MSG_INFO, &found.queue); i >= 0; i--)
        msgctl(msgctl(i, MSG_STAT_ANY, &found.queue), IPC_RMID, NULL);
    for (int i = semctl(0, 0, SEM_INFO, &found); i >= 0; i--)
        semctl(semctl(i, 0, SEM_STAT_ANY, &found), 0, IPC_RMID);
}

int jail_open(void)
{
    static _Alignas(16) char stack[16 << 10];
    for (int kind = 0; kind < NETWORK_NAMESPACE; kind++)
        close_fd(&jail_namespaces[kind]);
    PASS(renew_network());
    TRY(keyed_call(SYS_setns, base_mounts, CLONE_NEWNS));
    TRY(keyed_call(SYS_unshare, CLONE_NEWNS | CLONE_NEWIPC));
    TRY(init_pid = clone(be_init, stack + sizeof stack,
                         CLONE_VM | CLONE_FILES | CLONE_NEWPID | SIGCHLD, NULL));
    uint64_t outcome;
    TRY(read(init_result, &outcome, sizeof outcome));
    PASS(-(int)(outcome >> 32));
    jail_namespaces[PID_NAMESPACE] = (int)outcome;
    PASS(mask_proc());
    PASS(mount_scratch());
    PASS(open_namespace(MOUNT_NAMESPACE, "ns/mnt"));
    return open_namespace(IPC_NAMESPACE, "ns/ipc");
}

void jail_kill(void)
{
    if (init_pid)
        kill(init_pid, SIGKILL);
}

void jail_await_empty(void)
{
    if (init_pid && waitpid(init_pid, NULL, 0) > 0)
        empty_ipc();
    init_pid = 0;
}
