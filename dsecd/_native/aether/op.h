/*
 * Operations, and the daemon's handles on them.
 *
 * An operation is a command, a session, a file call or a connection. It has an input, two outputs
 * and a result. The daemon acts on it through handles, each named by the id of one of the daemon's
 * requests. The first handle has the operation's own id. Unless the operation is retained,
 * releasing that handle ends it.
 */
#pragma once

#include "arrivals.h"
#include "common/protocol.h"
#include "input.h"
#include "output.h"

struct op;

/* What differs between the kinds of operation. */
struct op_kind {
    /* End the operation. This must lead to op_finish, now or later. */
    void (*kill)(struct op *op);
    /* Handle a CONTROL frame. This may be NULL. */
    void (*control)(struct op *op, enum control action, uint32_t argument);
    bool ends_with_daemon;
};

/*
 * What a command's clock has measured. Moments are on the monotonic clock, and 0 stands for never.
 */
struct op_waits {
    bool are_measured;
    bool was_starved; /* it got almost no CPU, and was ended before it had had its time */
    uint64_t io_ns, io_moved_on_at;
    uint64_t daemon_ns, daemon_moved_on_at; /* the first omits the time without a daemon */
    uint64_t aether_stalled_ns;
    bool rules_out_kills; /* as in `struct cgroup_usage` */
};

struct op_result {
    enum failure failure;
    int error;
    enum ending ending;
    int wait_status;
    uint64_t oom_kills, duration_ns, cpu_ns, stalled_ns, memory_stalled_ns;
    uint64_t asked_ns, finished_ns; /* on the monotonic clock */
    struct op_waits waits;
};

struct op_stream {
    struct output output;
    struct op *op;
};

struct handle {
    struct handle *next;
    uint8_t id[AETHER_ID_SIZE];
    struct op *op;
    struct {
        uint32_t max_size; /* the size of the READ that waits for data, or 0 */
        uint64_t offset;
    } reads[2];
    bool reads_both; /* a READ_BOTH waits for data, at the offsets in `reads` */
    uint64_t written, input_end; /* offsets in this handle's input, and in the whole */
    bool has_closed;
    bool wants_wrote, wants_result, collects;
    bool has_controlled; /* a CONTROL that is sent again does nothing */
    bool orphaned;       /* its daemon has gone, and no client has asked for it since */
};

/* The part that all operations share. It is the first member of each kind's own structure. */
struct op {
    struct op *next;
    uint8_t id[AETHER_ID_SIZE];
    const struct op_kind *kind;
    struct handle *handles;
    struct input input;
    struct op_stream streams[2];
    struct arrivals arrivals; /* only those of a retained operation are recorded */
    struct op_result result;
    struct retained *retained;
    uint32_t pid;
    bool accepted, done;
};

/* Allocate `size` zeroed bytes that start with a new operation, which has its first handle. */
void *op_new(const uint8_t id[AETHER_ID_SIZE], const struct op_kind *kind, size_t size);
struct op *op_find(const uint8_t id[AETHER_ID_SIZE]);

/*
 * Each of these makes a pipe for the operation, and returns the far end or a negative errno. The
 * near end of a pipe is aether's, and the far end is the program's.
 */
int op_open_input(struct op *op);
int op_open_output(struct op *op, size_t stream, struct output_limits limits);

/*
 * Make a pipe, store its end number `near_end` in `near` as non-blocking, and return the other end.
 */
int open_pipe(int *near, int near_end);

/* Use one descriptor as both the input and the first output, and take it over. */
int op_open_both(struct op *op, int fd, struct output_limits limits);

/* Feed the operation the input that came with its request. */
void op_begin_input(struct op *op, struct bytes data, uint32_t flags);

/* Write the pending input and, once it is all written, answer the WRITE frames that wait. */
void op_push_input(struct op *op);

/* Return whether the operation is stuck until the daemon sends more input or takes its output. */
bool op_needs_daemon(const struct op *op);
/*
 * Return whether the daemon that asked for the operation has gone, and no new one has resumed it.
 */
bool op_has_lost_daemon(const struct op *op);
/* Return a count that grows whenever the operation is given input, or its output is read. */
uint64_t op_bytes_moved(const struct op *op);

/* Report to the daemon that the operation has started. */
void op_accept(struct op *op);

/* End both outputs with what has been written so far. */
void op_end_output(struct op *op);

/* Send the result, and free the operation if nothing holds it. */
void op_finish(struct op *op);
void op_fail(struct op *op, enum failure failure, int error);

/* End and free the operation, if it is neither retained nor held by its first handle. */
void op_drop_if_unheld(struct op *op);

struct handle *handle_new(const uint8_t id[AETHER_ID_SIZE], struct op *op);
struct handle *handle_find(const uint8_t id[AETHER_ID_SIZE]);
/* Iterate over all handles. Pass NULL to get the first. After the last, this returns NULL. */
struct handle *handle_next(const struct handle *handle);

/*
 * Add input. Bytes that this handle has already written are skipped, so a WRITE can be sent again.
 */
void handle_write(struct handle *handle, uint64_t offset, struct bytes data, bool last);
void handle_read(struct handle *handle, size_t stream, uint64_t offset, uint32_t max_size);
/* Answer with both outputs in their order: at once, or with `waits` when there is more of them. */
void handle_read_both(struct handle *handle, const uint64_t offsets[2], bool waits);

/* Send the result through this handle, now or when the operation is done. */
void handle_wait(struct handle *handle);
void handle_send_accepted(const struct handle *handle);
void handle_release(struct handle *handle);
