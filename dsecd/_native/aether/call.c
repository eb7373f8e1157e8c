/* Answers seccomp notifications, and reaches the caller through its files in /proc. */
#include "call.h"

#include <fcntl.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/resource.h>

#include "common/scope.h"

#define FREE_PAGE_FAULTS 2048
#define STATUS_SIZE 2048

int call_listener = -1;

static bool respond(struct seccomp_notif_resp response)
{
    return ioctl(call_listener, SECCOMP_IOCTL_NOTIF_SEND, &response) == 0;
}

void call_return(const struct call *call, long result)
{
    if (result < 0)
        respond((struct seccomp_notif_resp){.id = call->id, .error = (int)result});
    else
        respond((struct seccomp_notif_resp){.id = call->id, .val = result});
}

bool call_continue(const struct call *call)
{
    return respond(
        (struct seccomp_notif_resp){.id = call->id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE});
}

/*
 * Open one of the caller's files in /proc. Its thread id could have passed to another process, so
 * the file is trusted only if the call is still waiting after the open.
 */
static int open_callers(const struct call *call, const char *name, int flags)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", call->thread, name);
    scoped_fd fd = open(path, flags | O_CLOEXEC);
    TRY(fd);
    TRY(ioctl(call_listener, SECCOMP_IOCTL_NOTIF_ID_VALID, &call->id));
    return take_fd(&fd);
}

/* Return the last number in the line of /proc/PID/status with that label, or `otherwise`. */
static uint64_t status_number(const char *status, const char *label, uint64_t otherwise)
{
    const char *line = strstr(status, label);
    if (!line)
        return otherwise;
    const char *last = strchrnul(line + 1, '\n');
    while (*--last != '\t' && last > line)
        continue;
    return strtoull(last, NULL, 10);
}

static void read_status(const struct call *call, char text[STATUS_SIZE])
{
    scoped_fd status = open_callers(call, "status", O_RDONLY);
    ssize_t size = read(status, text, STATUS_SIZE - 1);
    text[size > 0 ? size : 0] = '\0';
}

uid_t call_user(const struct call *call)
{
    char status[STATUS_SIZE];
    read_status(call, status);
    return (uid_t)status_number(status, "\nUid:", NO_ID);
}

gid_t call_group(const struct call *call)
{
    char status[STATUS_SIZE];
    read_status(call, status);
    return (gid_t)status_number(status, "\nGid:", NO_ID);
}

static long page_faults(void)
{
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_minflt + usage.ru_majflt;
}

/*
 * Return whether the caller's page tables are no larger than its pages and threads explain.
 *
 * When aether is the first to touch one of the caller's pages, the kernel charges the page tables
 * to aether, so a sandbox could have it fill the host with them. After FREE_PAGE_FAULTS such
 * faults, aether therefore stays out of any process that fails this test.
 */
static bool has_modest_page_tables(const struct call *call)
{
    char status[STATUS_SIZE];
    read_status(call, status);
    uint64_t resident_kib = status_number(status, "\nVmRSS:", 0);
    uint64_t modest_kib = 256 + resident_kib / 128 + 8 * status_number(status, "\nThreads:", 0);
    return status_number(status, "\nVmPTE:", UINT64_MAX) <= modest_kib;
}

/* Read the caller's memory into `to` or, if that is NULL, write to it from `from`. */
static int copy(const struct call *call, uint64_t address, void *to, const void *from, size_t size)
{
    static long faults;
    if (faults > FREE_PAGE_FAULTS && !has_modest_page_tables(call))
        return -EFAULT;
    scoped_fd memory = open_callers(call, "mem", O_RDWR);
    PASS(memory);
    long before = page_faults();
    ssize_t copied =
        to ? pread(memory, to, size, (off_t)address) : pwrite(memory, from, size, (off_t)address);
    faults += page_faults() - before;
    return copied == (ssize_t)size ? 0 : -EFAULT;
}

int call_read(const struct call *call, uint64_t address, void *data, size_t size)
{
    return copy(call, address, data, NULL, size);
}

int call_write(const struct call *call, uint64_t address, const void *data, size_t size)
{
    return copy(call, address, NULL, data, size);
}

int call_give_descriptor(const struct call *call, int fd, bool closes_on_exec)
{
    struct seccomp_notif_addfd request = {
        .id = call->id,
        .srcfd = (uint32_t)fd,
        .newfd_flags = closes_on_exec ? O_CLOEXEC : 0,
    };
    int number = ioctl(call_listener, SECCOMP_IOCTL_NOTIF_ADDFD, &request);
    TRY(number);
    return number;
}
