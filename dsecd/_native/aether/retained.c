/* Keeps the list of retained operations, and bounds it by dropping old results. */
#include "retained.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <time.h>

#include "channel.h"

/*
 * Of the results that have been collected, the newest stay, up to this many and this much output.
 */
#define MAX_COLLECTED 256
#define MAX_COLLECTED_OUTPUT (64 << 20)

#define MAX_LISTED_ARGUMENTS 2048

struct retained {
    struct retained *next;
    struct op *op;
    uint64_t started; /* nanoseconds since the epoch */
    uint32_t flags, size;
    bool collected;
    char argv[];
};

static struct retained *all; /* most recently started or collected first */

void retained_forget(struct op *op)
{
    struct retained *retained = op->retained;
    UNLINK(all, retained);
    free(retained);
    op->retained = NULL;
    op_drop_if_unheld(op);
}

void retained_mark_collected(struct op *op)
{
    struct retained *retained = op->retained;
    if (!retained)
        return;
    retained->collected = true;
    UNLINK(all, retained);
    retained->next = all;
    all = retained;
}

/* Drop the collected results that pass the limits, and return how many operations are left. */
static size_t forget_old_results(void)
{
    size_t count = 0, collected = 0;
    uint64_t output = 0;
    for (struct retained *retained = all, *next; retained; retained = next) {
        next = retained->next;
        struct op *op = retained->op;
        if (retained->collected && op->done) {
            if (++collected > MAX_COLLECTED || output > MAX_COLLECTED_OUTPUT) {
                retained_forget(op);
                continue;
            }
            output += op->streams[0].output.capacity + op->streams[1].output.capacity;
        }
        count++;
    }
    return count;
}

bool retained_add(struct op *op, const char **argv, uint32_t flags)
{
    if (forget_old_results() >= AETHER_MAX_RETAINED) {
        op_fail(op, FAILURE_TOO_MANY, EMFILE);
        return false;
    }
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    struct retained *retained = reallocate(NULL, sizeof *retained + MAX_LISTED_ARGUMENTS);
    *retained = (struct retained){.next = all, .op = op, .flags = flags};
    retained->started = (uint64_t)now.tv_sec * 1000 * MILLISECOND + (uint64_t)now.tv_nsec;
    for (; argv && *argv; argv++) {
        size_t size = MIN(strlen(*argv) + 1, MAX_LISTED_ARGUMENTS - retained->size);
        memcpy(retained->argv + retained->size, *argv, size);
        retained->size += (uint32_t)size;
    }
    op->retained = all = retained;
    return true;
}

void retained_list(const uint8_t id[AETHER_ID_SIZE])
{
    frame_begin(FRAME_LISTING, id);
    for (const struct retained *retained = all; retained; retained = retained->next) {
        if (!retained->size)
            continue;
        put_raw(retained->op->id, AETHER_ID_SIZE);
        put_u32(retained->op->pid);
        put_u32(retained->flags);
        put_u32(retained->op->done);
        put_u64(retained->started);
        put_u32(retained->size);
        put_raw(retained->argv, retained->size);
    }
}
