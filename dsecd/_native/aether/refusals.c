#include "refusals.h"

#include <linux/seccomp.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "allocations.h"
#include "channel.h"
#include "common/scope.h"
#include "loop.h"

/* aether is outside the sandbox's limits, so a flood is answered slowly. */
#define FREE_REFUSALS 256
#define ALLOWED_CALLS_BETWEEN_RESTS 32
#define REST (10 * MILLISECOND)

static struct {
    uint32_t call, times; /* an ioctl's request is in the upper half of `call` */
} untold[64];
static unsigned refused;

static void on_call(struct watch *watch);
static struct watch listener = {.fd = -1, .ready = on_call};

void refusals_report(void)
{
    if (!channel_has_room())
        return;
    for (size_t i = 0; i < COUNT(untold) && untold[i].times; i++) {
        frame_begin(FRAME_NOTED, (const uint8_t[AETHER_ID_SIZE]){0});
        put_u32(untold[i].call);
        put_u32(untold[i].times);
        untold[i].times = 0;
    }
}

static void count(uint32_t call)
{
    for (size_t i = 0; i < COUNT(untold); i++)
        if (!untold[i].times || untold[i].call == call) {
            untold[i].call = call;
            untold[i].times += untold[i].times < UINT32_MAX;
            return;
        }
}

void refusals_note(uint32_t what)
{
    count(what);
    refusals_report();
}

/*
 * A Landlock rule keeps a deleted file alive, and nothing in /proc shows that. So aether leaves a
 * mark among its own descriptors, which `isolation/deleted_files.py` looks for.
 */
static void allow_landlock(int listener_fd, const struct seccomp_notif *call)
{
    static int mark = -1;
    if (mark < 0)
        mark = memfd_create("used-landlock", MFD_CLOEXEC);
    struct seccomp_notif_resp answer = {.id = call->id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
    ioctl(listener_fd, SECCOMP_IOCTL_NOTIF_SEND, &answer);
}

static void refuse(int listener_fd, const struct seccomp_notif *call)
{
    bool is_ioctl = call->data.nr == SYS_ioctl;
    refusals_note((uint32_t)call->data.nr | (is_ioctl ? (uint32_t)call->data.args[1] << 16 : 0));
    struct seccomp_notif_resp answer = {.id = call->id, .error = is_ioctl ? -ENOTTY : -EPERM};
    ioctl(listener_fd, SECCOMP_IOCTL_NOTIF_SEND, &answer);
}

static void on_rested(struct timer *timer)
{
    (void)timer;
    watch_set(&listener, EPOLLIN);
}

/* Programs may make the calls that are let through all their lives, so only their rate counts. */
static bool are_allowed_calls_too_fast(void)
{
    static uint64_t counted_since;
    static unsigned calls;
    if (monotonic_ns() - counted_since >= REST) {
        counted_since = monotonic_ns();
        calls = 0;
    }
    return ++calls >= ALLOWED_CALLS_BETWEEN_RESTS;
}

static void on_call(struct watch *watch)
{
    static struct timer rest = {.expired = on_rested};
    struct seccomp_notif call = {0};
    if (ioctl(watch->fd, SECCOMP_IOCTL_NOTIF_RECV, &call) < 0)
        return; /* its caller has been interrupted */
    bool must_rest;
    if (call.data.nr == SYS_fallocate) {
        allocations_request(watch->fd, &call);
        must_rest = are_allowed_calls_too_fast();
    } else if (call.data.nr == SYS_landlock_create_ruleset) {
        allow_landlock(watch->fd, &call);
        must_rest = are_allowed_calls_too_fast();
    } else {
        refuse(watch->fd, &call);
        must_rest = refused == FREE_REFUSALS;
        refused += !must_rest;
    }
    if (must_rest) {
        watch_set(watch, 0);
        timer_set(&rest, now_ns() + REST);
    }
}

int refusals_init(int fd)
{
    listener.fd = fd;
    return watch_set(&listener, EPOLLIN);
}
