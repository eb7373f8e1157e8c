/*
 * Remembers in which order, and when, the bytes of an operation's two outputs arrived. A reader can
 * then have both as one sequence, although each has a pipe and a buffer of its own.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "output.h"

/* How far both outputs had got at one moment. */
struct arrival {
    uint64_t totals[2];
    uint64_t time_ns; /* since the epoch */
};

struct arrivals {
    struct arrival *all; /* oldest first */
    size_t count, capacity;
};

/* Record that the outputs have these totals now. Call this whenever one of them has grown. */
void arrivals_note(struct arrivals *arrivals, uint64_t first_total, uint64_t second_total);

/*
 * Add to the unfinished frame the pieces of output that follow `offsets`, oldest first, as many as
 * one answer may have.
 */
void arrivals_put(const struct arrivals *arrivals, const struct output *const outputs[2],
                  const uint64_t offsets[2]);
