/*
 * An operation: a command, a session, a file call or a connection. It has an input, two outputs and
 * a result. The daemon acts on it through handles, each named by the id of one of its requests. The
 * first has the operation's own id, and unless the operation is kept, releasing that one ends it.
 */
#pragma once

#include "common/protocol.h"
#include "input.h"
#include "output.h"

struct op;

struct op_kind {
    /* Must lead to op_finish, now or later. */
    void (*kill)(struct op *op);
    /* Optional. */
    void (*control)(struct op *op, enum control action, uint32_t argument);
    bool ends_with_daemon;
};

/* What a command's clock has measured. Moments are on the monotonic clock, and 0 stands for never. */
struct op_waits {
    bool are_measured;
    bool was_starved; /* it was ended before it had had its time, since it got almost no CPU */
    uint64_t io_ns, io_moved_on_at;
    uint64_t daemon_ns, daemon_moved_on_at; /* the first leaves out when its clock was stopped */
    uint64_t aether_stalled_ns;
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
        uint32_t max_size; /* a READ of this many bytes waits for data */
        uint64_t offset;
    } reads[2];
    uint64_t written, input_end; /* the second counts in the whole input */
    bool has_closed;
    bool wants_wrote, wants_result, collects;
    bool has_controlled; /* so that a CONTROL that is sent again does nothing */
    bool orphaned;       /* its daemon has gone, and no client has asked for it since */
};

/* The first member of each kind's own structure. */
struct op {
    struct op *next;
    uint8_t id[AETHER_ID_SIZE];
    const struct op_kind *kind;
    struct handle *handles;
    struct input input;
    struct op_stream streams[2];
    struct op_result result;
    struct retained *retained;
    uint32_t pid;
    bool accepted, done;
};

/* Returns `size` zeroed bytes that start with a listed operation. It has its first handle. */
void *op_new(const uint8_t id[AETHER_ID_SIZE], const struct op_kind *kind, size_t size);
struct op *op_find(const uint8_t id[AETHER_ID_SIZE]);

/* Each returns the far end of a new pipe, or a negative errno. */
int op_open_input(struct op *op);
int op_open_output(struct op *op, size_t stream, struct output_limits limits);

/* Makes the pipe, with a near end that does not block. */
int open_pipe(int *near, int near_end);

/* Reads and writes one descriptor, and takes it. */
int op_open_both(struct op *op, int fd, struct output_limits limits);

/* Gives the input that came with the request. */
void op_begin_input(struct op *op, struct bytes data, uint32_t flags);
void op_push_input(struct op *op);

/* Whether it can get no further until the daemon sends more input, or takes its output. */
bool op_needs_daemon(const struct op *op);
/* Whether the daemon that asked for it has gone, and no new one has taken it up. */
bool op_has_lost_daemon(const struct op *op);
/* A count that grows whenever it is given input, or its output is read. */
uint64_t op_bytes_moved(const struct op *op);

/* Tells the daemon that it has started. */
void op_accept(struct op *op);

/* Ends both outputs with what has been written so far. */
void op_end_output(struct op *op);

/* Sends the result. Frees the operation if nothing holds it. */
void op_finish(struct op *op);
void op_fail(struct op *op, enum failure failure, int error);

/* Ends and frees it, if it is neither kept nor held by its first handle. */
void op_drop_if_unheld(struct op *op);

struct handle *handle_new(const uint8_t id[AETHER_ID_SIZE], struct op *op);
struct handle *handle_find(const uint8_t id[AETHER_ID_SIZE]);
/* Goes through them all, from NULL to NULL. */
struct handle *handle_next(const struct handle *handle);
void handle_write(struct handle *handle, uint64_t offset, struct bytes data, bool last);
void handle_read(struct handle *handle, size_t stream, uint64_t offset, uint32_t max_size);
void handle_wait(struct handle *handle);
void handle_send_accepted(const struct handle *handle);
void handle_release(struct handle *handle);
