/*
 * One output stream of an operation. A byte is named by its offset from the stream's start. The
 * first `head` bytes and the last `tail` bytes are retained.
 */
#pragma once

#include <stdbool.h>

#include "loop.h"

struct output_limits {
    uint64_t head, tail;
    bool lossless; /* the writer waits, and only what the daemon has read is dropped */
};

struct output {
    struct watch pipe;
    struct output_limits limits;
    uint8_t *data;
    uint64_t capacity, total;
    uint64_t taken;        /* the daemon has read past this offset */
    uint64_t end;          /* where the stream stops; UINT64_MAX while its operation runs */
    struct timer reader_timer; /* until it expires, the writer waits for a slow reader */
    bool undrained;        /* at the end, the descriptor is closed and not drained */
    bool batched;          /* a READ waits until it can be answered in full */
    int error;             /* the errno that ended it, or 0 if the writer closed it */
};

/* Start to read a non-blocking descriptor, and take it over. */
int output_open(struct output *output, int fd, struct output_limits limits);

/* Read from the pipe once, and close it at its end. Return the number of bytes gained. */
size_t output_fill(struct output *output);

/* Read all that the pipe holds now, as far as there is space. */
void output_catch_up(struct output *output);

bool output_has_writer(const struct output *output);

/* Return whether the writer has to wait until the daemon has read more. */
bool output_is_backed_up(const struct output *output);

/* End the stream with what has been written so far. Later writes succeed, and are dropped. */
void output_finish(struct output *output);

/*
 * Record that the daemon needs nothing before `offset`. For `patience_ns` from now on, the writer
 * waits rather than overwrite what follows.
 */
void output_advance(struct output *output, uint64_t offset, uint64_t patience_ns);

/* Return the first retained offset from `offset` on, or the total if there is none. */
uint64_t output_first_retained(const struct output *output, uint64_t offset);

/*
 * Add to the unfinished frame the first retained offset from `offset` on, and then up to `max_size`
 * bytes from there. Return how many bytes those were.
 */
uint64_t output_put(const struct output *output, uint64_t offset, uint64_t max_size);

void output_free(struct output *output);

/*
 * Take over a descriptor, and drop all that comes from it until its writers have gone. Closing it
 * would kill them with SIGPIPE.
 */
void output_drain(int fd);

/* Drop what the pipe holds now. */
void output_skip(int fd);
