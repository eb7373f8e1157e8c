/* Keeps the files that describe a call's machine, and answers its sysinfo and sched_getaffinity. */
#include "machine.h"

#include <fcntl.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/mount.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <sys/uio.h>

#include "common/keyed.h"
#include "common/scope.h"
#include "forks.h"
#include "input.h"

#ifndef SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
#define SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV (1UL << 5)
#endif

#define TOP_DIRECTORY "/sys/fs"
#define MAX_CPUS 8192 /* the most that a kernel can be built for */
#define STACK_SIZE (256 << 10)
/*
 * When the executor is the first to touch one of a call's pages, the kernel charges the page tables
 * to the executor. After this many such pages, the kernel is left to answer the call itself, with
 * the host's figures.
 */
#define MAX_PAGE_FAULTS 1024

enum { I386_SYSINFO = 116, I386_SCHED_SETAFFINITY = 241, I386_SCHED_GETAFFINITY = 242 };

/* The layout of struct sysinfo in a 32-bit program. */
struct narrow_sysinfo {
    uint32_t uptime, loads[3], totalram, freeram, sharedram, bufferram, totalswap, freeswap;
    uint16_t procs, padding;
    uint32_t totalhigh, freehigh, mem_unit, reserved[2];
};

static int listener = -1;
static int writable_top; /* no path leads to this second mount of the files */
static _Atomic uint64_t memory_size;
static _Atomic uint32_t cpu_count;
static _Atomic long faults_in_this_call;

int machine_mount(void)
{
    static const char *const mounted[] = {
        MACHINE_DIRECTORY "/meminfo", MACHINE_DIRECTORY "/cpuinfo", MACHINE_DIRECTORY "/online",
    };
    TRY(keyed_call(SYS_mount, "tmpfs", TOP_DIRECTORY, "tmpfs", MS_NOSUID | MS_NODEV | MS_NOEXEC,
                   "mode=755"));
    TRY(mkdir(MACHINE_DIRECTORY, 0755));
    for (size_t i = 0; i < COUNT(mounted); i++)
        TRY(mknod(mounted[i], S_IFREG | 0644, 0));
    TRY(writable_top = (int)keyed_call(SYS_open_tree, AT_FDCWD, TOP_DIRECTORY,
                                       OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC));
    /* Whatever is bound from here on is read-only too. */
    struct mount_attr attributes = {.attr_set = MOUNT_ATTR_RDONLY};
    TRY(keyed_call(SYS_mount_setattr, AT_FDCWD, TOP_DIRECTORY, 0, &attributes, sizeof attributes));
    TRY(keyed_call(SYS_mount, MACHINE_DIRECTORY "/online", "/sys/devices/system/cpu/online", NULL,
                   MS_BIND, NULL));
    return 0;
}

int machine_resize(const struct executor_request *request)
{
    faults_in_this_call = 0;
    memory_size = request->memory_size;
    cpu_count = MIN(request->cpu_count, MAX_CPUS);
    for (uint32_t i = 0; i < request->machine_file_count; i++)
        PASS(input_take_file(writable_top));
    return 0;
}

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define RETURN(action) BPF_STMT(BPF_RET | BPF_K, action)
#define SKIP_UNLESS(value, count) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, count)

/*
 * The BPF rules for one architecture. A change of affinity succeeds and does nothing: the CPUs'
 * numbers are not the real ones, and calls that pinned themselves by them would all share the
 * host's first CPU.
 */
#define RULES(sysinfo, get_affinity, set_affinity)                  \
    LOAD(nr),                                                       \
    SKIP_UNLESS(sysinfo, 1), RETURN(SECCOMP_RET_USER_NOTIF),        \
    SKIP_UNLESS(get_affinity, 1), RETURN(SECCOMP_RET_USER_NOTIF),   \
    SKIP_UNLESS(set_affinity, 1), RETURN(SECCOMP_RET_ERRNO | 0),    \
    RETURN(SECCOMP_RET_ALLOW)
#define RULES_LENGTH 8

static struct msghdr *with_one_descriptor(struct msghdr *message)
{
    message->msg_controllen = CMSG_SPACE(sizeof(int));
    return message;
}

int machine_confine(int socket)
{
    /* The kernel takes the strictest answer of all filters, so this one can allow nothing more. */
    struct sock_filter rules[] = {
        LOAD(arch),
        SKIP_UNLESS(AUDIT_ARCH_I386, RULES_LENGTH),
        RULES(I386_SYSINFO, I386_SCHED_GETAFFINITY, I386_SCHED_SETAFFINITY),
        RULES(SYS_sysinfo, SYS_sched_getaffinity, SYS_sched_setaffinity),
    };
    /* The second flag keeps a signal from ending a call while the executor writes to its buffer. */
    unsigned long flags = SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    struct sock_fprog program = {COUNT(rules), rules};
    scoped_fd made = (int)keyed_call(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &program);
    TRY(made);

    union rights rights = {.space = {0}};
    rights.header.cmsg_len = CMSG_LEN(sizeof made);
    rights.header.cmsg_level = SOL_SOCKET;
    rights.header.cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(&rights.header), &made, sizeof made);
    TRY(sendmsg(socket, with_one_descriptor(&MESSAGE_WITH(rights)), MSG_NOSIGNAL));
    return 0;
}

static long page_faults(void)
{
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_minflt + usage.ru_majflt;
}

static int write_to_caller(const struct seccomp_notif *call, uint64_t address, void *data,
                           size_t size)
{
    if (call->data.arch == AUDIT_ARCH_I386)
        address = (uint32_t)address;
    struct iovec ours = {data, size}, theirs = {(void *)(uintptr_t)address, size};
    ssize_t written = process_vm_writev((pid_t)call->pid, &ours, 1, &theirs, 1, 0);
    return written == (ssize_t)size ? 0 : -EFAULT;
}

/* The next two return the system call's result, or a negative errno. */
static int answer_sysinfo(const struct seccomp_notif *call)
{
    struct sysinfo host;
    TRY(sysinfo(&host));
    if (call->data.arch == AUDIT_ARCH_I386) {
        struct narrow_sysinfo own = {.uptime = (uint32_t)host.uptime, .procs = 1, .mem_unit = 4096};
        own.totalram = own.freeram = (uint32_t)(memory_size / own.mem_unit);
        return write_to_caller(call, call->data.args[0], &own, sizeof own);
    }
    struct sysinfo own;
    memset(&own, 0, sizeof own); /* the caller sees its padding too */
    own.uptime = host.uptime;
    own.totalram = own.freeram = memory_size;
    own.procs = 1;
    own.mem_unit = 1;
    memcpy(own.loads, host.loads, sizeof own.loads);
    return write_to_caller(call, call->data.args[0], &own, sizeof own);
}

static int answer_affinity(const struct seccomp_notif *call)
{
    size_t capacity = (uint32_t)call->data.args[1];
    size_t word = call->data.arch == AUDIT_ARCH_I386 ? 4 : 8;
    size_t size = howmany(cpu_count, 8 * word) * word;
    if (capacity % word || capacity < size)
        return -EINVAL;
    uint8_t mask[MAX_CPUS / 8] = {0};
    for (uint32_t cpu = 0; cpu < cpu_count; cpu++)
        mask[cpu / 8] |= (uint8_t)(1 << cpu % 8);
    PASS(write_to_caller(call, call->data.args[2], mask, size));
    return (int)size;
}

static void answer_one(void)
{
    struct seccomp_notif call = {0};
    if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call) < 0)
        return; /* a signal has interrupted the caller */
    struct seccomp_notif_resp answer = {.id = call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
    if (faults_in_this_call < MAX_PAGE_FAULTS) {
        long before = page_faults();
        bool is_sysinfo =
            call.data.nr == (call.data.arch == AUDIT_ARCH_I386 ? I386_SYSINFO : SYS_sysinfo);
        int result = is_sysinfo ? answer_sysinfo(&call) : answer_affinity(&call);
        answer = (struct seccomp_notif_resp){
            .id = call.id, .val = MAX(result, 0), .error = MIN(result, 0)};
        faults_in_this_call += page_faults() - before;
    }
    ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &answer);
}

static void *serve(void *unused)
{
    struct pollfd watched = {listener, POLLIN, 0};
    while (poll(&watched, 1, -1) < 0 || !(watched.revents & POLLHUP)) /* the fork server has gone */
        answer_one();
    return unused;
}

int machine_listen(int socket)
{
    union rights rights = {.space = {0}};
    TRY(recvmsg(socket, with_one_descriptor(&MESSAGE_WITH(rights)), MSG_CMSG_CLOEXEC));
    if (rights.header.cmsg_len != CMSG_LEN(sizeof listener))
        return -ECHILD;
    memcpy(&listener, CMSG_DATA(&rights.header), sizeof listener);

    pthread_attr_t attributes;
    PASS(-pthread_attr_init(&attributes));
    PASS(-pthread_attr_setstacksize(&attributes, STACK_SIZE));
    int error = pthread_create(&(pthread_t){0}, &attributes, serve, NULL);
    pthread_attr_destroy(&attributes);
    return -error;
}
