/*
 * Moves a busy connection's bytes outside Python, so that the gateway's traffic can use every core.
 *
 * A thread calls `pump_splice` or `pump_send`, which return once the connection has been idle for a
 * moment, or after a short turn. The sockets must be non-blocking.
 */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* One turn of one direction of a connection. It starts as all zeros. */
struct pump {
    pthread_mutex_t lock; /* held while a socket is used */
    bool is_stopped;
    size_t pending; /* the bytes that wait in the pipe, or that are still to be sent */
};

/*
 * Splice from `source` through a pipe to `target`. Return 0 or a negative errno. The end of the
 * stream ends the turn, and is left for the caller to find.
 */
int pump_splice(struct pump *pump, int source, int pipe_in, int pipe_out, int target);

/* Send the `pending` bytes that lie before `end`. Return 0 or a negative errno. */
int pump_send(struct pump *pump, const char *end, int target);

/* End a turn from another thread. Once this has returned, its sockets may be closed. */
void pump_stop(struct pump *pump);

/* Return the CPU time that all turns have taken so far. */
uint64_t pump_cpu_ns(void);
