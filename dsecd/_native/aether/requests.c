/* Dispatches each frame by its type. A handler returns false if the frame is malformed. */
#include "requests.h"

#include "accept.h"
#include "cgroup.h"
#include "channel.h"
#include "clock.h"
#include "command.h"
#include "common/keyed.h"
#include "common/scope.h"
#include "disk_hold.h"
#include "events.h"
#include "identity.h"
#include "port.h"
#include "process.h"
#include "resume.h"
#include "retained.h"
#include "session.h"
#include "worker.h"

uint64_t filter_key;
static bool is_ready, is_paused;

static bool set_up(const uint8_t id[AETHER_ID_SIZE], struct fields *fields)
{
    static bool done;
    uint64_t key = take_u64(fields);
    const char *user = take_text(fields);
    const char *workdir = take_text(fields);
    if (fields->bad || done)
        return false;
    done = true;
    filter_key = key;
    int status;
    if ((status = identity_set_default(user)) < 0)
        channel_refuse(id, FAILURE_USER, -status);
    else if ((status = worker_make_workdir(workdir)) < 0)
        channel_refuse(id, FAILURE_FILE, -status);
    else
        frame_begin(FRAME_READY, id);
    is_ready = status >= 0;
    if (is_ready) {
        channel_flush(); /* the daemon has work of its own before it can send a command */
        cgroup_prepare();
    }
    return true;
}

static void set_frozen(bool frozen)
{
    if (frozen != loop_is_paused()) {
        loop_set_paused(frozen);
        cgroup_follow_pause();
    }
}

void request_go_on_without_daemon(void)
{
    set_frozen(is_paused || disk_hold_is_on());
}

void request_greet(void)
{
    frame_begin(FRAME_HELLO, (const uint8_t[AETHER_ID_SIZE]){0});
    put_u32(AETHER_VERSION);
    put_u32(is_ready);
    put_u64(resume_idle_ms());
    put_u32(is_paused);
    request_go_on_without_daemon(); /* the connection before may still have been open */
    resume_connected();
    events_flush();
}

static bool set_paused(struct fields *fields)
{
    bool paused = take_u32(fields), held = fields->left && take_u32(fields);
    if (fields->bad)
        return false;
    disk_hold_end();
    set_frozen((is_paused = paused) || held);
    return true;
}

static bool take_credit(struct fields *fields)
{
    uint64_t nanoseconds = take_u64(fields);
    bool is_answer = take_u32(fields);
    if (!fields->bad)
        clock_give_credit(nanoseconds, is_answer);
    return !fields->bad;
}

static bool write_input(struct handle *handle, struct fields *fields)
{
    uint64_t offset = take_u64(fields);
    bool last = take_u32(fields);
    struct bytes data = take_bytes(fields);
    if (!fields->bad)
        handle_write(handle, offset, data, last);
    return !fields->bad;
}

static bool read_output(struct handle *handle, struct fields *fields)
{
    uint32_t stream = take_u32(fields);
    uint64_t offset = take_u64(fields);
    uint32_t max_size = take_u32(fields);
    if (fields->bad || stream >= COUNT(handle->reads) || !max_size)
        return false;
    handle_read(handle, stream, offset, max_size);
    return true;
}

static bool read_both(struct handle *handle, struct fields *fields)
{
    uint64_t offsets[2];
    offsets[0] = take_u64(fields);
    offsets[1] = take_u64(fields);
    bool waits = take_u32(fields);
    if (!fields->bad)
        handle_read_both(handle, offsets, waits);
    return !fields->bad;
}

static bool control(struct handle *handle, struct fields *fields)
{
    struct op *op = handle->op;
    enum control action = take_u32(fields);
    uint32_t argument = take_u32(fields);
    if (fields->bad)
        return false;
    if (action == CONTROL_FORGET) {
        retained_forget(op);
        return true;
    }
    bool again = handle->has_controlled;
    handle->has_controlled = true;
    if (!again && !op->done && op->kind->control)
        op->kind->control(op, action, argument);
    handle_send_accepted(handle);
    return true;
}

static bool wait_for_result(struct handle *handle, struct fields *fields)
{
    (void)fields;
    handle->collects = true;
    handle_wait(handle);
    return true;
}

static bool kill_op(struct handle *handle, struct fields *fields)
{
    (void)fields;
    handle_wait(handle);
    if (!handle->op->done)
        handle->op->kind->kill(handle->op);
    return true;
}

static bool join(const uint8_t id[AETHER_ID_SIZE], struct fields *fields)
{
    struct op *op = op_find(take_id(fields));
    if (fields->bad)
        return false;
    struct handle *handle = handle_find(id);
    if (handle)
        handle->orphaned = false;
    else if (resume_was_abandoned(id))
        channel_refuse(id, FAILURE_FORGOTTEN, 0);
    else if (op)
        handle_new(id, op);
    else
        channel_refuse(id, FAILURE_UNKNOWN_OP, ESRCH);
    return true;
}

static bool release(const uint8_t id[AETHER_ID_SIZE], struct fields *fields)
{
    struct handle *handle = handle_find(id);
    bool undelivered = fields->left && take_u32(fields);
    if (handle && undelivered)
        resume_abandon(handle);
    else if (handle)
        handle_release(handle);
    return true;
}

typedef bool start_function(const uint8_t id[AETHER_ID_SIZE], struct fields *fields);
typedef bool handle_function(struct handle *handle, struct fields *fields);

/*
 * Start an operation at most once for each id. A request that is sent again resumes the same
 * operation.
 */
static bool start_once(start_function *start, const uint8_t *id, struct fields *fields)
{
    struct handle *handle = handle_find(id);
    struct op *op = handle ? handle->op : op_find(id);
    if (!op && resume_was_abandoned(id)) {
        channel_refuse(id, FAILURE_FORGOTTEN, 0);
        return true;
    }
    if (!op)
        return start(id, fields);
    handle = handle ?: handle_new(id, op);
    handle->orphaned = false;
    if (op->accepted)
        handle_send_accepted(handle);
    handle_wait(handle);
    return true;
}

static bool act_on_handle(handle_function *act, const uint8_t *id, struct fields *fields)
{
    struct handle *handle = handle_find(id);
    if (handle)
        return act(handle, fields);
    channel_refuse(id, FAILURE_UNKNOWN_OP, ESRCH);
    return true;
}

static bool act(const struct frame_header *header, struct fields *fields)
{
    const uint8_t *id = header->id;
    switch (header->type) {
    case FRAME_SETUP:
        return set_up(id, fields);
    case FRAME_PAUSE:
        return set_paused(fields);
    case FRAME_RUN:
        return start_once(command_start, id, fields);
    case FRAME_FILE:
        return start_once(worker_start, id, fields);
    case FRAME_SESSION:
        return start_once(session_start, id, fields);
    case FRAME_SESSION_EXEC:
        return start_once(session_start_exec, id, fields);
    case FRAME_CONNECT:
        return start_once(port_connect, id, fields);
    case FRAME_ACCEPT:
        return start_once(accept_start, id, fields);
    case FRAME_JOIN:
        return join(id, fields);
    case FRAME_WRITE:
        return act_on_handle(write_input, id, fields);
    case FRAME_READ:
        return act_on_handle(read_output, id, fields);
    case FRAME_READ_BOTH:
        return act_on_handle(read_both, id, fields);
    case FRAME_CONTROL:
        return act_on_handle(control, id, fields);
    case FRAME_WAIT:
        return act_on_handle(wait_for_result, id, fields);
    case FRAME_KILL:
        return act_on_handle(kill_op, id, fields);
    case FRAME_LIST:
        retained_list(id);
        return true;
    case FRAME_ASK_PROCESSES:
        frame_begin(FRAME_PROCESSES_UNTIL, id);
        put_u64(process_last_seen_ns());
        return true;
    case FRAME_CREDIT:
        return take_credit(fields);
    case FRAME_RELEASE:
        channel_note_use();
        return release(id, fields);
    default:
        return false;
    }
}

void request_handle(const struct frame_header *header, struct fields *fields)
{
    if (header->type != FRAME_ASK_PROCESSES) /* this question does not count as activity */
        resume_note_activity();
    if (!act(header, fields))
        channel_refuse(header->id, FAILURE_BAD_FRAME, EBADMSG);
}
