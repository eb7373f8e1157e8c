/*
 * One output stream of an operation. A byte is named by its offset from the stream's start. The
 * first `head` bytes and the last `tail` bytes are kept.
 */
#pragma once

#include <stdbool.h>

#include "loop.h"

struct output_limits {
    uint64_t head, tail;
    bool lossless; /* make the writer wait, and drop only what the daemon has read past */
};

struct output {
    struct watch pipe;
    struct output_limits limits;
    uint8_t *data;
    uint64_t capacity, total;
    uint64_t taken;        /* the daemon has read past this offset */
    uint64_t end;          /* where the stream stops; UINT64_MAX while its operation runs */
    struct timer reader_timer; /* until its deadline, the writer waits for a reader that has fallen behind */
    bool undrained;        /* at the end, the descriptor is just closed */
    bool batched;          /* a READ waits until it can be answered in full */
    int error;             /* what ended it, if not the writer's closing */
};

/* Takes the descriptor, which must not block. */
int output_open(struct output *output, int fd, struct output_limits limits);

/* Reads what the pipe holds, once. Closes it at its end. Returns the bytes gained. */
size_t output_fill(struct output *output);

bool output_has_writer(const struct output *output);

/* Whether the writer has to wait until the daemon has read more. */
bool output_is_backed_up(const struct output *output);

/* The stream ends with what has been written so far. Later writes succeed, and are dropped. */
void output_finish(struct output *output);

/* The daemon needs nothing before `offset`. */
void output_advance(struct output *output, uint64_t offset);

/* Puts the first kept offset from `offset` on, and then up to `most` bytes, in the open frame. */
void output_put(const struct output *output, uint64_t offset, uint64_t max_size);

void output_free(struct output *output);

/* Takes the descriptor, and drops all that comes from it until its writers have gone. */
void output_drain(int fd);

/* Drops what the pipe holds now. */
void output_skip(int fd);
