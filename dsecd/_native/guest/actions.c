/*
 * The actions that a guest has besides the launcher's. Binary arguments are in hexadecimal.
 *
 * A saved VM keeps the guest program that it was started with, so the actions' names and arguments
 * must not change.
 */
#include <fcntl.h>
#include <ftw.h>
#include <linux/blkpg.h>
#include <linux/fs.h>
#include <linux/netlink.h>
#include <linux/random.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/statvfs.h>
#include <sys/un.h>
#include <time.h>

#include "changes.h"
#include "common/kernel.h"
#include "common/scope.h"
#include "launcher/plan.h"
#include "port.h"

#define TIMEOUT_MS 60000

static size_t unhex(const char *text, uint8_t *bytes, size_t capacity)
{
    size_t size = 0;
    for (; size < capacity && text[0] && text[1]; text += 2) {
        int high = text[0] % 16 + 9 * (text[0] > '9'), low = text[1] % 16 + 9 * (text[1] > '9');
        bytes[size++] = (uint8_t)(high << 4 | low);
    }
    return size;
}

/* await PATH TEXT: Wait until the file exists and, unless TEXT is empty, contains TEXT. */
static int do_await(const union argument *a)
{
    for (int waited = 0; waited < TIMEOUT_MS; waited++) {
        char text[256] = {0};
        scoped_fd fd = open(a[0].text, O_RDONLY | O_CLOEXEC);
        if (fd >= 0 &&
            (!*a[1].text || (read(fd, text, sizeof text - 1) > 0 && strstr(text, a[1].text))))
            return 0;
        usleep(1000);
    }
    return -ETIMEDOUT;
}

/* put PATH FLAGS TEXT: Write TEXT to the file. Do nothing if it cannot be opened. */
static int do_put(const union argument *a)
{
    scoped_fd fd = open(a[0].text, O_WRONLY | O_NONBLOCK | O_CLOEXEC | (int)a[1].number, 0644);
    if (fd >= 0)
        write_all(fd, a[2].text, strlen(a[2].text));
    return 0;
}

/* tell PATH: Output the start of the file. */
static int do_tell(const union argument *a)
{
    char text[4096];
    scoped_fd fd = open(a[0].text, O_RDONLY | O_CLOEXEC);
    ssize_t size = read(fd, text, sizeof text);
    return size > 0 ? output(text, (size_t)size) : 0;
}

static unsigned processes;

static int count_lines(const char *path, const struct stat *info, int kind, struct FTW *position)
{
    (void)info, (void)kind;
    FILE *file = strcmp(path + position->base, "cgroup.procs") ? NULL : fopen(path, "re");
    for (int letter; file && (letter = getc_unlocked(file)) != EOF;)
        processes += letter == '\n';
    if (file)
        fclose(file);
    return 0;
}

/* count CGROUP DISK: Output a line with the cgroup's processes and the disk's bytes in use. */
static int do_count(const union argument *a)
{
    char line[48];
    struct statvfs disk = {0};
    statvfs(a[1].text, &disk);
    processes = 0;
    nftw(a[0].text, count_lines, 4, FTW_PHYS);
    unsigned long long used = (disk.f_blocks - disk.f_bfree) * disk.f_frsize;
    return output(line, (size_t)sprintf(line, "%u %llu\n", processes, used));
}

/* mount-device DEVICE TYPE TARGET FLAGS OPTIONS: Mount a block device. */
static int do_mount_device(const union argument *a)
{
    TRY(syscall(SYS_mount, a[0].text, a[2].text, a[1].text, a[3].number, a[4].text));
    return 0;
}

/* partition DEVICE NUMBER START SIZE: Add a partition to a disk that has no partition table. */
static int do_partition(const union argument *a)
{
    struct blkpg_partition part = {
        .pno = (int)a[1].number, .start = (long long)a[2].number, .length = (long long)a[3].number};
    struct blkpg_ioctl_arg request = {BLKPG_ADD_PARTITION, 0, sizeof part, &part};
    TRY(ioctl(a[0].fd, BLKPG, &request));
    return 0;
}

/*
 * fork CGROUP FLAGS: Run the rest of the plan in a child, whose standard input will be relayed to
 * the daemon.
 */
static int do_fork(const union argument *a)
{
    int ends[2];
    TRY(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
    aether = ends[0];
    PASS(move_fd(REPORT_FD, ends[1]));
    struct clone_arguments arguments = {.flags = a[1].number | CLONE_INTO_CGROUP,
                                        .exit_signal = SIGCHLD,
                                        .cgroup = (uint64_t)a[0].fd};
    long pid = syscall(SYS_clone3, &arguments, sizeof arguments);
    TRY(pid);
    is_child = pid == 0;
    return (int)pid;
}

/* switch-root PATH: Make PATH the root. pivot_root(2) cannot leave the initial root. */
static int do_switch_root(const union argument *a)
{
    TRY(chdir(a[0].text));
    TRY(syscall(SYS_mount, ".", "/", NULL, MS_MOVE, NULL));
    TRY(chroot("."));
    return 0;
}

/* connect PATH: Connect to aether again, after a sync. */
static int do_connect(const union argument *a)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, a[0].text, sizeof address.sun_path - 1);
    TRY(aether = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    TRY(connect(aether, (struct sockaddr *)&address, sizeof address));
    return 0;
}

/* hush FLAG: Stop relaying what aether sends, or start again. */
static int do_hush(const union argument *a)
{
    is_quiesced = a[0].number;
    return 0;
}

/* clock NANOSECONDS: Set the time of day. */
static int do_clock(const union argument *a)
{
    struct timespec now = {(time_t)(a[0].number / 1000000000), (long)(a[0].number % 1000000000)};
    TRY(clock_settime(CLOCK_REALTIME, &now));
    return 0;
}

/* reseed DEVICE BYTES: Add entropy, and reseed the kernel's random number generator at once. */
static int do_reseed(const union argument *a)
{
    struct {
        int bits, size;
        uint8_t bytes[32];
    } seed = {0};
    seed.size = (int)unhex(a[1].text, seed.bytes, sizeof seed.bytes);
    seed.bits = 8 * seed.size;
    TRY(ioctl(a[0].fd, RNDADDENTROPY, &seed));
    TRY(ioctl(a[0].fd, RNDRESEEDCRNG));
    return 0;
}

/* still-disk PATH FLAG: Write a file system out and freeze it, or thaw it. */
static int do_still_disk(const union argument *a)
{
    scoped_fd fd = open(a[0].text, O_RDONLY | O_CLOEXEC);
    if (a[1].number)
        sync();
    ioctl(fd, a[1].number ? FIFREEZE : FITHAW, 0);
    return 0;
}

/*
 * netlink BYTES: Send rtnetlink requests. Programs in the guest may have changed its link, so
 * refusals are ignored.
 */
static int do_netlink(const union argument *a)
{
    static uint8_t requests[4096];
    scoped_fd fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE);
    return write_all(fd, requests, unhex(a[0].text, requests, sizeof requests));
}

/* changes VIEW UPPER INDEX: Output what an overlay has changed. See changes.h. */
static int do_changes(const union argument *a)
{
    return output_changes(a[0].text, a[1].text, a[2].text);
}

const struct action_type own_actions[] = {
    {"await", "tt", do_await},
    {"put", "tnt", do_put},
    {"tell", "t", do_tell},
    {"count", "tt", do_count},
    {"mount-device", "tttnt", do_mount_device},
    {"partition", "snnn", do_partition},
    {"fork", "sn", do_fork},
    {"switch-root", "t", do_switch_root},
    {"connect", "t", do_connect},
    {"hush", "n", do_hush},
    {"clock", "n", do_clock},
    {"reseed", "st", do_reseed},
    {"still-disk", "tn", do_still_disk},
    {"netlink", "t", do_netlink},
    {"changes", "ttt", do_changes},
    {0},
};
