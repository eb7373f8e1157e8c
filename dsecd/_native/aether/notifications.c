/* Receives each notification, dispatches it by system call, and limits their rate. */
#include "notifications.h"

#include <linux/audit.h>
#include <linux/fs.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "allocations.h"
#include "call.h"
#include "common/protocol.h"
#include "common/scope.h"
#include "events.h"
#include "file_flags.h"
#include "loop.h"
#include "machine.h"
#include "pipe_guard.h"
#include "socketcall.h"

/*
 * aether is outside the sandbox's limits, so it answers a flood of calls slowly. Each call has a
 * cost. When the costs within THROTTLE_TIME reach BUDGET, aether takes no call for that long.
 */
#define THROTTLE_TIME (10 * MILLISECOND)
#define BUDGET 256
enum cost { CHEAP = 1, COSTLY = BUDGET / 32, WHOLE_BUDGET = BUDGET };
#define FREE_REFUSALS 256

#define SOCKETCALL (-1) /* only i386 has it */

static void on_call(struct watch *watch);
static struct watch listener = {.fd = -1, .ready = on_call};

/*
 * Translate an i386 system call's number. The filter hands over only these calls of a 32-bit
 * program.
 */
static long number_of_i386_call(int number)
{
    switch (number) {
    case 54: return SYS_ioctl;
    case 102: return SOCKETCALL;
    case 116: return SYS_sysinfo;
    case 187: /* sendfile */
    case 239: /* sendfile64 */
    case 313: return SYS_splice;
    case 241: return SYS_sched_setaffinity;
    case 242: return SYS_sched_getaffinity;
    case 14: /* mknod */
    case 297: return SYS_mknodat;
    case 324: return SYS_fallocate;
    default: return number; /* the calls from 424 on have one number everywhere */
    }
}

static struct call describe(const struct seccomp_notif *notification)
{
    const struct seccomp_data *data = &notification->data;
    struct call call = {
        .id = notification->id, .thread = (pid_t)notification->pid, .number = data->nr};
    memcpy(call.arguments, data->args, sizeof call.arguments);
    if ((call.is_32_bit = data->arch == AUDIT_ARCH_I386)) {
        call.number = number_of_i386_call(data->nr);
        for (size_t i = 0; i < COUNT(call.arguments); i++)
            call.arguments[i] = (uint32_t)call.arguments[i];
    }
    return call;
}

/*
 * Let a call make a Landlock ruleset. A Landlock rule keeps a deleted file alive, and nothing in
 * /proc shows that. So aether leaves a mark among its own descriptors, which
 * `isolation/deleted_files.py` looks for.
 */
static void allow_landlock(const struct call *call)
{
    static int mark = -1;
    if (mark < 0)
        mark = memfd_create("used-landlock", MFD_CLOEXEC);
    call_continue(call);
}

/* Fail a forbidden call, and record it. After FREE_REFUSALS, each costs the whole budget. */
static enum cost refuse(const struct call *call, uint32_t what, int error)
{
    static unsigned refused;
    events_add(what);
    call_return(call, -error);
    if (refused == FREE_REFUSALS)
        return WHOLE_BUDGET;
    refused++;
    return CHEAP;
}

/*
 * Fail a call that Docker allows to root. Docker refuses other users too, so their attempts are not
 * recorded.
 */
static enum cost refuse_unsupported(const struct call *call, enum event what)
{
    if (call_user(call) == 0)
        events_add(what);
    call_return(call, -EPERM);
    return COSTLY;
}

static enum cost handle_ioctl(const struct call *call)
{
    uint16_t request = (uint16_t)call->arguments[1];
    if (request != (uint16_t)FS_IOC_GETFLAGS && request != (uint16_t)FS_IOC_SETFLAGS)
        return refuse(call, SYS_ioctl | (uint32_t)request << 16, ENOTTY);
    file_flags_request(call);
    return COSTLY;
}

static enum cost handle(const struct call *call)
{
    switch (call->number) {
    case SYS_sched_getaffinity:
        machine_get_affinity(call);
        return CHEAP;
    case SYS_sched_setaffinity:
        machine_set_affinity(call);
        return CHEAP;
    case SYS_sysinfo:
        machine_sysinfo(call);
        return CHEAP;
    case SYS_sendfile:
    case SYS_splice:
        if (pipe_guard_start() == 0)
            call_continue(call);
        else
            call_return(call, -EINVAL); /* programs then fall back to copying */
        return CHEAP;
    case SOCKETCALL:
        socketcall_request(call);
        return COSTLY;
    case SYS_fallocate:
        allocations_request(call);
        return COSTLY;
    case SYS_landlock_create_ruleset:
        allow_landlock(call);
        return COSTLY;
    case SYS_ioctl:
        return handle_ioctl(call);
#ifdef SYS_mknod
    case SYS_mknod:
#endif
    case SYS_mknodat:
        return refuse_unsupported(call, EVENT_DEVICE_FILE);
    case SYS_socket:
        return refuse_unsupported(call, EVENT_RAW_SOCKET);
    case SYS_setsockopt:
        return refuse_unsupported(call, EVENT_TRANSPARENT_SOCKET);
    default:
        return refuse(call, (uint32_t)call->number, EPERM);
    }
}

static void on_throttle_over(struct timer *timer)
{
    (void)timer;
    watch_set(&listener, EPOLLIN);
}

static void on_call(struct watch *watch)
{
    static struct timer throttle = {.expired = on_throttle_over};
    static uint64_t counted_since;
    static unsigned spent;
    struct seccomp_notif notification = {0};
    if (ioctl(watch->fd, SECCOMP_IOCTL_NOTIF_RECV, &notification) < 0)
        return; /* the caller has been interrupted */
    if (monotonic_ns() - counted_since >= THROTTLE_TIME) {
        counted_since = monotonic_ns();
        spent = 0;
    }
    struct call call = describe(&notification);
    spent += handle(&call);
    if (spent >= BUDGET) {
        watch_set(watch, 0);
        timer_set(&throttle, now_ns() + THROTTLE_TIME);
    }
}

void notifications_serve(void)
{
    if (poll(&(struct pollfd){.fd = listener.fd, .events = POLLIN}, 1, 1) > 0)
        on_call(&listener);
}

int notifications_init(int fd)
{
    listener.fd = call_listener = fd;
    return watch_set(&listener, EPOLLIN);
}
