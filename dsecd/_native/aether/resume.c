/* Times out orphaned handles, and remembers the ids of the abandoned ones. */
#include "resume.h"

#include <string.h>

#define ORPHAN_TIMEOUT (120000 * MILLISECOND)
#ifndef MAX_REMEMBERED
#define MAX_REMEMBERED 65536
#endif

/*
 * A ring holds the last MAX_REMEMBERED abandoned ids. Every new operation looks for its id here, so
 * the entries whose ids have the same first byte form a chain, from the newest back. Entries are
 * numbered from 1, and a chain ends at the first one that has been overwritten.
 */
struct remembered {
    uint8_t id[AETHER_ID_SIZE];
    uint64_t previous_in_chain;
};

static struct remembered *ring;
static uint64_t newest, newest_in_chain[256];
static uint64_t last_activity;

static struct remembered *entry(uint64_t number)
{
    return &ring[(number - 1) % MAX_REMEMBERED];
}

void resume_abandon(struct handle *handle)
{
    bool is_power_of_two = !(newest & (newest - 1));
    if (newest < MAX_REMEMBERED && is_power_of_two)
        ring = reallocate(ring, (newest ? 2 * newest : 1) * sizeof *ring);
    struct remembered *added = entry(++newest);
    memcpy(added->id, handle->id, AETHER_ID_SIZE);
    added->previous_in_chain = newest_in_chain[handle->id[0]];
    newest_in_chain[handle->id[0]] = newest;
    handle_release(handle);
}

bool resume_was_abandoned(const uint8_t id[AETHER_ID_SIZE])
{
    uint64_t number = newest_in_chain[id[0]];
    while (number && newest - number < MAX_REMEMBERED) {
        if (!memcmp(entry(number)->id, id, AETHER_ID_SIZE))
            return true;
        number = entry(number)->previous_in_chain;
    }
    return false;
}

static void abandon_orphans(bool all)
{
    /* Each release starts the search again, since it can free any operation. */
    for (struct handle *handle = handle_next(NULL); handle;)
        if (handle->orphaned && (all || handle->op->kind->ends_with_daemon)) {
            resume_abandon(handle);
            handle = handle_next(NULL);
        } else {
            handle = handle_next(handle);
        }
}

static void on_orphan_timeout(struct timer *timer)
{
    (void)timer;
    abandon_orphans(true);
}

void resume_connected(void)
{
    static struct timer orphan_timer = {.expired = on_orphan_timeout};
    for (struct handle *handle = NULL; (handle = handle_next(handle));) {
        memset(handle->reads, 0, sizeof handle->reads);
        handle->reads_both = handle->wants_wrote = handle->wants_result = false;
        handle->orphaned = true;
        timer_set(&orphan_timer, now_ns() + ORPHAN_TIMEOUT);
    }
    abandon_orphans(false);
}

void resume_note_activity(void)
{
    last_activity = monotonic_ns();
}

uint64_t resume_idle_ms(void)
{
    for (struct handle *handle = NULL; (handle = handle_next(handle));)
        if (!handle->op->done && !handle->orphaned)
            return 0;
    return (monotonic_ns() - last_activity) / MILLISECOND;
}
