/* Queues a sandbox's fallocate calls, and admits each against the disk's free space. */
#include "allocations.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/statfs.h>

#include "alarm.h"
#include "common/protocol.h"
#include "common/scope.h"
#include "disk.h"
#include "events.h"

#define CHECK_INTERVAL (5 * MILLISECOND)
/* Space that is taken from the reserve counts twice for this long, so the daemon sees each step. */
#define RESERVE_STEP (250 * MILLISECOND)
/*
 * A call is large if it asks for more than the reserve divided by this. A large call takes the
 * node-wide lock of disk.h, and so waits for those of other sandboxes.
 */
#define LARGE_DIVISOR 32
/* A large call waits no longer than this for the lock, so that a neighbour cannot shut it out. */
#define LOCK_TIMEOUT (1000 * MILLISECOND)

/* A call that waits for its answer, or one that has been let through and may still be running. */
struct allocation {
    struct allocation *next;
    uint64_t id, size, asked_at;
    uint32_t thread;
    int descriptor;
    bool is_running, is_large, is_finished;
    long user_ticks; /* its thread's user time when first read, and -1 until then */
};

static struct allocation *allocations; /* oldest first */
static uint64_t from_reserve, from_reserve_until;

/*
 * Guess whether a call that was let through has returned. The kernel does not say when a call ends,
 * but its thread then sleeps or runs its own code.
 */
static bool has_finished(struct allocation *allocation)
{
    char path[64], text[512] = "", state;
    long ticks;
    snprintf(path, sizeof path, "/proc/%u/task/%u/stat", allocation->thread, allocation->thread);
    scoped_fd fd = open(path, O_RDONLY | O_CLOEXEC);
    const char *fields = fd < 0 || read(fd, text, sizeof text - 1) < 0 ? NULL : strrchr(text, ')');
    if (!fields ||
        sscanf(fields, ") %c %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %ld", &state, &ticks) != 2)
        return true;
    if (allocation->user_ticks < 0)
        allocation->user_ticks = ticks;
    return (state != 'R' && state != 'D') || ticks > allocation->user_ticks + 1;
}

/*
 * Fail the call with `error`, or let it go ahead if that is 0. Return false if a signal has
 * interrupted it meanwhile.
 */
static bool answer(const struct allocation *allocation, int error)
{
    struct call call = {.id = allocation->id};
    if (!error)
        return call_continue(&call);
    call_return(&call, -error);
    return true;
}

/*
 * Return whether the sandbox could expect to get `size` bytes: what its disk limit has left or, if
 * it has no limit, as much as the reserve.
 */
static bool is_modest(uint64_t size, const struct disk_state *disk)
{
    struct statfs own;
    if (statfs("/", &own) == 0 && own.f_blocks * (uint64_t)own.f_frsize != disk->size)
        return size <= own.f_bavail * (uint64_t)own.f_frsize;
    return size <= disk->reserve.bytes;
}

/* Fail a call that the node's disk has no space for. The file may turn out to be on a tmpfs. */
static void refuse(const struct allocation *allocation, const struct disk_state *disk)
{
    char path[64];
    struct statfs target;
    snprintf(path, sizeof path, "/proc/%u/fd/%d", allocation->thread, allocation->descriptor);
    if (statfs(path, &target) == 0 && target.f_type == TMPFS_MAGIC) {
        answer(allocation, EOPNOTSUPP); /* the C library then writes to each page instead */
        return;
    }
    if (is_modest(allocation->size, disk))
        events_add(EVENT_NO_SPACE);
    answer(allocation, ENOSPC);
}

/*
 * Admit a call, refuse it, or leave it waiting. `taken` is what the calls that are running may yet
 * take.
 */
static void consider(struct allocation *allocation, uint64_t taken)
{
    struct disk_state disk;
    uint64_t now = monotonic_ns(), size = allocation->size;
    if (size > INT64_MAX || !disk_read_state(&disk)) { /* the kernel refuses a negative length */
        answer(allocation, 0);
        allocation->is_finished = true;
        return;
    }
    allocation->is_large = size > disk.reserve.bytes / LARGE_DIVISOR;
    if (allocation->is_large) {
        if (!disk_try_lock() && now < allocation->asked_at + LOCK_TIMEOUT)
            return;
        disk_read_state(&disk); /* the lock's last holder may have only just finished */
    }

    uint64_t above_reserve = disk.free.bytes - MIN(disk.free.bytes, disk.reserve.bytes);
    uint64_t max_size = MAX(above_reserve, disk.free.bytes / 2);
    if (now >= from_reserve_until)
        from_reserve = 0;
    if (size > max_size) {
        refuse(allocation, &disk);
        allocation->is_finished = true;
    } else if (taken + from_reserve + size <= max_size) {
        allocation->is_running = answer(allocation, 0);
        allocation->is_finished = !allocation->is_running;
        if (allocation->is_running && taken + size > above_reserve) {
            from_reserve_until = from_reserve ? from_reserve_until : now + RESERVE_STEP;
            from_reserve += size;
        }
    }
}

static void forget_finished(void)
{
    for (struct allocation **link = &allocations, *each; (each = *link);) {
        if (each->is_finished) {
            *link = each->next;
            free(each);
        } else {
            link = &each->next;
        }
    }
}

static void on_alarm(struct watch *watch);
static struct watch next_check = {.fd = -1, .ready = on_alarm};

/* Consider each waiting call, and release the lock unless a large one is running. */
static void serve(void)
{
    uint64_t taken = 0;
    for (const struct allocation *each = allocations; each; each = each->next)
        taken += each->is_running && !each->is_finished ? each->size : 0;

    bool needs_lock = false;
    for (struct allocation *each = allocations; each; each = each->next) {
        if (!each->is_running && !each->is_finished) {
            consider(each, taken);
            taken += each->is_running ? each->size : 0;
        }
        needs_lock |= each->is_large && each->is_running && !each->is_finished;
    }
    if (!needs_lock)
        disk_unlock();
    forget_finished();
}

static void on_alarm(struct watch *watch)
{
    for (struct allocation *each = allocations; each; each = each->next)
        each->is_finished = each->is_running && has_finished(each);
    serve();
    if (!allocations || alarm_set(watch, CHECK_INTERVAL) < 0)
        watch_close(watch);
}

void allocations_request(const struct call *call)
{
    const uint64_t *arguments = call->arguments;
    struct allocation **link = &allocations;
    for (; *link; link = &(*link)->next)
        /* A thread makes one call at a time. */
        (*link)->is_finished = (*link)->thread == (uint32_t)call->thread;
    *link = reallocate(NULL, sizeof **link);
    **link = (struct allocation){
        .id = call->id,
        .size = call->is_32_bit ? arguments[4] | arguments[5] << 32 : arguments[3],
        .asked_at = monotonic_ns(),
        .thread = (uint32_t)call->thread,
        .descriptor = (int)arguments[0],
        .user_ticks = -1,
    };
    serve();
    if (allocations && next_check.fd < 0 && alarm_set(&next_check, CHECK_INTERVAL) < 0)
        watch_close(&next_check);
}
