/*
 * Reads a run's standard output and error, each in a thread of its own.
 *
 * When `splice` or `sendfile` waits for a socket or a terminal, the kernel holds the lock of the
 * pipe at its other end. Whoever reads or closes that pipe then waits for the lock, even with
 * O_NONBLOCK, and no signal ends that wait. So the executor's main thread, which enforces the
 * limits, only ever polls these pipes. The end of the call frees the lock.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define OUTPUT_COUNT 2

struct output {
    char *data; /* its head, and then its tail */
    size_t size, capacity;
    uint64_t total; /* including what has been dropped */
};

/* Start the threads. The executor must not fork afterwards. */
int outputs_init(void);

/*
 * Take over the reading ends of the pipes, and retain the first `head` and last `tail` bytes of
 * each.
 */
void outputs_begin(const int pipes[OUTPUT_COUNT], uint64_t head, uint64_t tail);

/* Return whether any process could still write to one of the pipes. */
bool outputs_have_writer(void);

/* Wait until what is in the pipes by now has been read. The caller frees each `data`. */
int outputs_finish(struct output outputs[OUTPUT_COUNT]);
