#include "resume.h"

#include <string.h>

#define ORPHAN_PATIENCE (120000 * MILLISECOND)
#ifndef MAX_REMEMBERED
#define MAX_REMEMBERED 65536
#endif

static uint8_t (*given_up)[AETHER_ID_SIZE]; /* a ring */
static size_t given_up_count;
static uint64_t last_activity;

void resume_give_up(struct handle *handle)
{
    if (given_up_count < MAX_REMEMBERED)
        given_up = reallocate(given_up, (given_up_count + 1) * sizeof *given_up);
    memcpy(given_up[given_up_count++ % MAX_REMEMBERED], handle->id, AETHER_ID_SIZE);
    handle_release(handle);
}

bool resume_was_given_up(const uint8_t id[AETHER_ID_SIZE])
{
    for (size_t i = 0; i < given_up_count && i < MAX_REMEMBERED; i++)
        if (!memcmp(given_up[i], id, AETHER_ID_SIZE))
            return true;
    return false;
}

static void give_up_orphans(bool all)
{
    /* From the start each time, since a release can free any operation. */
    for (struct handle *handle = handle_next(NULL); handle;)
        if (handle->orphaned && (all || handle->op->kind->ends_with_daemon)) {
            resume_give_up(handle);
            handle = handle_next(NULL);
        } else {
            handle = handle_next(handle);
        }
}

static void on_impatient(struct timer *timer)
{
    (void)timer;
    give_up_orphans(true);
}

void resume_connected(void)
{
    static struct timer patience = {.expired = on_impatient};
    for (struct handle *handle = NULL; (handle = handle_next(handle));) {
        memset(handle->reads, 0, sizeof handle->reads);
        handle->wants_wrote = handle->wants_result = false;
        handle->orphaned = true;
        timer_set(&patience, now_ns() + ORPHAN_PATIENCE);
    }
    give_up_orphans(false);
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
