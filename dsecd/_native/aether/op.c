/* Keeps the list of operations, and answers the reads, writes and waits on their handles. */
#include "op.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

#include "channel.h"
#include "common/scope.h"
#include "resume.h"
#include "retained.h"

/* Output up to this size travels with the result, which saves a round trip. */
#define INLINE_OUTPUT (64 << 10)

/*
 * A writer waits for a reader that has asked this recently, and a slower reader gets a gap. One that
 * reads both outputs passes them on to a pipe or a terminal, which may stall for longer.
 */
#define READER_TIMEOUT (100 * MILLISECOND)
#define BOTH_READER_TIMEOUT (20000 * MILLISECOND)

#define EACH_HANDLE(op) for (struct handle *handle = (op)->handles; handle; handle = handle->next)

static struct op *ops;

/* Answer the handle's waiting READ, if there is data for it or the stream has ended. */
static void answer_read(struct handle *handle, size_t stream)
{
    const struct op *op = handle->op;
    const struct output *output = &op->streams[stream].output;
    bool is_open = output->pipe.fd >= 0 || (!op->done && !output->end); /* or yet to open */
    uint64_t offset = handle->reads[stream].offset, max_size = handle->reads[stream].max_size;
    bool too_little =
        offset <= output->total && output->total - offset < (output->batched ? max_size : 1);
    if (!max_size || (too_little && is_open))
        return;
    frame_begin(FRAME_DATA, handle->id);
    put_u32((uint32_t)stream);
    put_u32((uint32_t)(output->error ?: op->input.error));
    output_put(output, offset, max_size);
    handle->reads[stream].max_size = 0;
}

/* Answer the handle's READ_BOTH, unless it `waits` and there is nothing new. */
static void answer_read_both(struct handle *handle, bool waits)
{
    struct op *op = handle->op;
    const struct output *const outputs[] = {&op->streams[0].output, &op->streams[1].output};
    const uint64_t offsets[] = {handle->reads[0].offset, handle->reads[1].offset};
    bool has_ended = op->done && outputs[0]->pipe.fd < 0 && outputs[1]->pipe.fd < 0;
    bool has_more = offsets[0] < outputs[0]->total || offsets[1] < outputs[1]->total;
    if (!handle->reads_both)
        return;
    for (size_t i = 0; waits && i < COUNT(offsets); i++)
        output_advance(&op->streams[i].output, offsets[i], BOTH_READER_TIMEOUT);
    if (waits && !has_ended && !has_more)
        return;
    frame_begin(FRAME_BOTH, handle->id);
    put_u32(has_ended);
    put_u64(outputs[0]->total);
    put_u64(outputs[1]->total);
    arrivals_put(&op->arrivals, outputs, offsets);
    handle->reads_both = false;
}

/* Record what a stream has gained, and answer the reads that wait for it. */
static void pass_output_on(struct op *op, size_t stream)
{
    if (op->retained)
        arrivals_note(&op->arrivals, op->streams[0].output.total, op->streams[1].output.total);
    EACH_HANDLE(op) {
        answer_read(handle, stream);
        answer_read_both(handle, true);
    }
}

static void on_output(struct watch *watch)
{
    struct op_stream *stream = OWNER(watch, struct op_stream, output.pipe);
    if (stream->op->retained) /* or the other stream's later bytes could come in between */
        output_catch_up(&stream->output);
    else
        output_fill(&stream->output);
    pass_output_on(stream->op, (size_t)(stream - stream->op->streams));
}

void handle_read_both(struct handle *handle, const uint64_t offsets[2], bool waits)
{
    for (size_t i = 0; i < COUNT(handle->reads); i++)
        handle->reads[i].offset = offsets[i];
    handle->reads_both = true;
    answer_read_both(handle, waits);
}

void handle_read(struct handle *handle, size_t stream, uint64_t offset, uint32_t max_size)
{
    handle->reads[stream].max_size = MIN(max_size, AETHER_MAX_CHUNK);
    handle->reads[stream].offset = offset;
    output_advance(&handle->op->streams[stream].output, offset, READER_TIMEOUT);
    answer_read(handle, stream);
}

void op_push_input(struct op *op)
{
    if (!input_push(&op->input))
        return;
    EACH_HANDLE(op)
        if (handle->wants_wrote) {
            frame_begin(FRAME_WROTE, handle->id);
            put_u64(handle->written);
            put_u32(op->input.delivered >= handle->input_end);
            handle->wants_wrote = false;
        }
}

static void on_input(struct watch *watch)
{
    op_push_input(OWNER(watch, struct op, input.pipe));
}

void op_begin_input(struct op *op, struct bytes data, uint32_t flags)
{
    op->handles->written = data.size;
    input_add(&op->input, data, !(flags & OP_MORE_INPUT));
    op_push_input(op);
}

void handle_write(struct handle *handle, uint64_t offset, struct bytes data, bool last)
{
    if (offset > handle->written) {
        channel_refuse(handle->id, FAILURE_BAD_FRAME, ESPIPE);
        return;
    }
    size_t repeated = MIN(handle->written - offset, data.size);
    struct bytes fresh = {data.data + repeated, data.size - repeated};
    input_add(&handle->op->input, fresh, last && !handle->has_closed);
    handle->has_closed |= last;
    handle->written += fresh.size;
    if (fresh.size)
        handle->input_end = handle->op->input.added;
    handle->wants_wrote = true;
    op_push_input(handle->op);
}

struct handle *handle_new(const uint8_t id[AETHER_ID_SIZE], struct op *op)
{
    struct handle *handle = reallocate(NULL, sizeof *handle);
    *handle = (struct handle){.next = op->handles, .op = op};
    memcpy(handle->id, id, sizeof handle->id);
    return op->handles = handle;
}

struct handle *handle_next(const struct handle *handle)
{
    if (handle && handle->next)
        return handle->next;
    struct op *op = handle ? handle->op->next : ops;
    while (op && !op->handles)
        op = op->next;
    return op ? op->handles : NULL;
}

struct handle *handle_find(const uint8_t id[AETHER_ID_SIZE])
{
    struct handle *handle = handle_next(NULL);
    while (handle && memcmp(handle->id, id, sizeof handle->id))
        handle = handle_next(handle);
    return handle;
}

void *op_new(const uint8_t id[AETHER_ID_SIZE], const struct op_kind *kind, size_t size)
{
    struct op *op = memset(reallocate(NULL, size), 0, size);
    memcpy(op->id, id, sizeof op->id);
    op->kind = kind;
    op->result.asked_ns = monotonic_ns();
    op->input.pipe = (struct watch){.fd = -1, .ready = on_input};
    for (size_t i = 0; i < COUNT(op->streams); i++) {
        op->streams[i].op = op;
        op->streams[i].output.pipe = (struct watch){.fd = -1, .ready = on_output};
    }
    handle_new(id, op)->wants_result = true;
    op->next = ops;
    return ops = op;
}

static bool is_held(const struct op *op)
{
    EACH_HANDLE(op)
        if (!memcmp(handle->id, op->id, sizeof op->id))
            return true;
    return op->retained;
}

struct op *op_find(const uint8_t id[AETHER_ID_SIZE])
{
    struct op *op = ops;
    while (op && (memcmp(op->id, id, sizeof op->id) || !is_held(op)))
        op = op->next;
    return op;
}

int open_pipe(int *near, int near_end)
{
    int ends[2];
    TRY(pipe2(ends, O_CLOEXEC));
    *near = ends[near_end];
    scoped_fd far = ends[!near_end];
    TRY(fcntl(*near, F_SETFL, O_NONBLOCK));
    TRY(fchmod(far, 0666)); /* so that any user can reopen it, as /dev/stdout */
    return take_fd(&far);
}

int op_open_input(struct op *op)
{
    return open_pipe(&op->input.pipe.fd, 1);
}

int op_open_output(struct op *op, size_t stream, struct output_limits limits)
{
    scoped_fd near = -1;
    scoped_fd far = open_pipe(&near, 0);
    PASS(far);
    PASS(output_open(&op->streams[stream].output, take_fd(&near), limits));
    return take_fd(&far);
}

int op_open_both(struct op *op, int fd, struct output_limits limits)
{
    PASS(output_open(&op->streams[0].output, fd, limits));
    TRY(op->input.pipe.fd = fcntl(fd, F_DUPFD_CLOEXEC, 0));
    return 0;
}

bool op_needs_daemon(const struct op *op)
{
    /* A retained operation gets input whenever its caller likes, so none is owed to it. */
    return (!op->retained && input_is_used_up(&op->input)) ||
           output_is_backed_up(&op->streams[0].output) ||
           output_is_backed_up(&op->streams[1].output);
}

bool op_has_lost_daemon(const struct op *op)
{
    bool has_orphan = false;
    EACH_HANDLE(op)
        has_orphan |= handle->orphaned;
    return has_orphan || !channel_is_connected();
}

uint64_t op_bytes_moved(const struct op *op)
{
    return op->input.delivered + op->streams[0].output.taken + op->streams[1].output.taken;
}

void handle_send_accepted(const struct handle *handle)
{
    frame_begin(FRAME_ACCEPTED, handle->id);
    put_u32(handle->op->pid);
}

void op_accept(struct op *op)
{
    op->accepted = true;
    EACH_HANDLE(op)
        if (handle->wants_result)
            handle_send_accepted(handle);
}

static void send_result(const struct handle *handle)
{
    const struct op *op = handle->op;
    const struct op_result *result = &op->result;
    if (handle->collects)
        retained_mark_collected(handle->op);
    frame_begin(FRAME_DONE, handle->id);
    put_u32(result->failure);
    put_u32((uint32_t)result->error);
    put_u32(result->ending);
    put_u32((uint32_t)result->wait_status);
    put_u64(result->oom_kills);
    put_u64(result->duration_ns);
    put_u64(result->cpu_ns);
    put_u64(result->stalled_ns);
    put_u64(result->memory_stalled_ns);
    put_u64(result->asked_ns);
    put_u64(result->finished_ns);
    for (size_t i = 0; i < COUNT(op->streams); i++) {
        const struct output *output = &op->streams[i].output;
        put_u64(output->total);
        put_u64(MIN(output->total, output->limits.head + output->limits.tail));
        output_put(output, 0, output->limits.lossless ? 0 : INLINE_OUTPUT);
    }
    if (result->waits.are_measured) {
        put_u64(result->waits.io_ns);
        put_u64(result->waits.io_moved_on_at);
        put_u64(result->waits.daemon_ns);
        put_u64(result->waits.daemon_moved_on_at);
        put_u64(result->waits.aether_stalled_ns);
        put_u32(result->waits.was_starved);
        put_u32(result->waits.rules_out_kills);
    }
}

void handle_wait(struct handle *handle)
{
    handle->wants_result = true;
    if (handle->op->done)
        send_result(handle);
}

void op_drop_if_unheld(struct op *op)
{
    if (is_held(op))
        return;
    if (!op->done) {
        op->kind->kill(op);
    } else if (!op->handles) {
        UNLINK(ops, op);
        for (size_t i = 0; i < COUNT(op->streams); i++)
            output_free(&op->streams[i].output);
        free(op->arrivals.all);
        free(op);
    }
}

void op_end_output(struct op *op)
{
    for (size_t i = 0; i < COUNT(op->streams); i++) {
        output_finish(&op->streams[i].output);
        pass_output_on(op, i);
    }
}

void op_finish(struct op *op)
{
    op->done = true;
    op->result.finished_ns = monotonic_ns();
    if (op->handles)
        resume_note_activity();
    input_close(&op->input);
    op_push_input(op);
    op_end_output(op);
    EACH_HANDLE(op)
        if (handle->wants_result)
            send_result(handle);
    op_drop_if_unheld(op);
}

void op_fail(struct op *op, enum failure failure, int error)
{
    op->result.failure = failure;
    op->result.error = error;
    op_finish(op);
}

void handle_release(struct handle *handle)
{
    struct op *op = handle->op;
    UNLINK(op->handles, handle);
    bool unwanted = handle->wants_wrote;
    free(handle);
    for (const struct handle *other = op->handles; other; other = other->next)
        unwanted &= !other->wants_wrote;
    if (unwanted) { /* drop the rest of a write that was cancelled */
        op->input.size = op->input.written;
        op->input.added = op->input.delivered;
        op_push_input(op);
    }
    op_drop_if_unheld(op);
}
