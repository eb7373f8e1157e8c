/* Polls the node's disk while no daemon is connected, and decides when the hold is on. */
#include "disk_hold.h"

#include <sys/param.h>
#include <sys/wait.h>

#include "alarm.h"
#include "channel.h"
#include "common/protocol.h"
#include "disk.h"
#include "events.h"

/* The next check comes before the disk could fill at this speed, within the bounds below. */
#define FASTEST_BYTES_PER_NS 20
#define SHORTEST_INTERVAL (10 * MILLISECOND)
#define LONGEST_INTERVAL (250 * MILLISECOND)
#define FULL_DIVISOR 16 /* "full" is below this part of the reserve, as for the daemon */
#define HARMLESS_HOLD (1000 * MILLISECOND)

static struct disk_amounts lowest_allowed;
static uint64_t held_at;
static bool was_connected, has_noted;

static bool has_processes(void)
{
    siginfo_t unused;
    return waitid(P_ALL, 0, &unused, WEXITED | WNOHANG | WNOWAIT | __WALL) == 0;
}

static bool is_below(struct disk_amounts free, struct disk_amounts bound)
{
    return free.bytes < bound.bytes || free.entries < bound.entries;
}

/*
 * Return the free amount below which the hold begins. If the last daemon has already dealt with a
 * shortage, only a further fall counts.
 */
static uint64_t bound_for(uint64_t free, uint64_t reserve)
{
    return MAX(MIN(reserve, free - free / 4), reserve / FULL_DIVISOR);
}

static void note_once(void)
{
    if (!has_noted)
        events_add(EVENT_DISK_HOLD);
    has_noted = true;
}

static void on_alarm(struct watch *alarm)
{
    struct disk_state disk;
    if (channel_is_connected() || !has_processes() || !disk_read_state(&disk)) {
        watch_close(alarm);
        return;
    }
    struct disk_amounts full = {disk.reserve.bytes / FULL_DIVISOR,
                                disk.reserve.entries / FULL_DIVISOR};
    if (is_below(disk.free, full) || (held_at && monotonic_ns() - held_at > HARMLESS_HOLD))
        note_once();
    if (is_below(disk.free, lowest_allowed) != disk_hold_is_on())
        held_at = held_at ? 0 : monotonic_ns();
    uint64_t interval = MAX(disk.free.bytes / FASTEST_BYTES_PER_NS, SHORTEST_INTERVAL);
    alarm_set(alarm, held_at ? LONGEST_INTERVAL : MIN(interval, LONGEST_INTERVAL));
}

void disk_hold_follow_daemon(void)
{
    static struct watch alarm = {.fd = -1, .ready = on_alarm};
    struct disk_state disk;
    if (channel_is_connected() == was_connected)
        return;
    was_connected = !was_connected;
    if (was_connected && held_at)
        note_once();
    has_noted = false;
    if (was_connected || !disk_read_state(&disk))
        return;
    if (!held_at) {
        lowest_allowed.bytes = bound_for(disk.free.bytes, disk.reserve.bytes);
        lowest_allowed.entries = bound_for(disk.free.entries, disk.reserve.entries);
    }
    alarm_set(&alarm, 1);
}

bool disk_hold_is_on(void)
{
    return held_at;
}

void disk_hold_end(void)
{
    held_at = 0;
}
