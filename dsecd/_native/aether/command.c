/* The life of a command: opening its streams, starting it, ending it and sending its result. */
#include "command.h"

#include <signal.h>

#include "clock.h"
#include "common/scope.h"
#include "main_process.h"
#include "process.h"
#include "retained.h"
#include "terminal.h"

#define MAX_RETAINED_OUTPUT (1ULL << 30)
#define MAX_TIMEOUT_MS (1ULL << 40)

struct command {
    struct op op;
    struct process process;
    struct clock clock;
    struct timer timer; /* schedules the checks of its outputs after it has exited */
};

static struct command *init; /* the one with OP_INIT, while it runs */

static void finish(struct command *command)
{
    struct process *process = &command->process;
    struct op_result *result = &command->op.result;
    timer_cancel(&command->timer);
    result->duration_ns = (result->ending ? process->killed : process->exited) - process->started;
    process_account(process, result);
    process_finish(process);
}

static void on_exited(struct timer *timer)
{
    struct command *command = OWNER(timer, struct command, timer);
    struct op_stream *streams = command->op.streams;
    uint64_t exited = command->process.exited;
    if (!command->process.killed &&
        (output_has_writer(&streams[0].output) || output_has_writer(&streams[1].output)) &&
        clock_has_time_for_output(&command->clock, exited))
        timer_poll(timer, exited);
    else
        finish(command);
}

static void on_ended(struct process *process)
{
    struct command *command = OWNER(process, struct command, process);
    clock_stop(&command->clock);
    clock_note_leftovers(&command->clock, process->pid);
    if (main_process_has_id(command->op.id) || command == init)
        main_process_set(0);
    if (command == init) {
        init = NULL;
        if (getpid() == 1) /* only then is every process that it can see the sandbox's */
            kill(-1, SIGKILL);
    }
    command->timer.expired = on_exited;
    on_exited(&command->timer);
}

static void end(struct command *command, enum ending ending)
{
    if (command->process.killed || process_has_exited(&command->process))
        return; /* it ended in time */
    command->op.result.ending = ending;
    clock_stop(&command->clock);
    process_kill(&command->process);
}

static void on_timeout(struct clock *clock)
{
    end(OWNER(clock, struct command, clock), ENDED_BY_TIMEOUT);
}

static void kill_command(struct op *op)
{
    end(OWNER(op, struct command, op), ENDED_BY_KILL);
}

static void control(struct op *op, enum control action, uint32_t argument)
{
    pid_t pid = OWNER(op, struct command, op)->process.pid;
    if (action == CONTROL_RESIZE)
        terminal_resize(op, argument);
    else if (action == CONTROL_HANG_UP && op->input.medium == INPUT_TERMINAL) {
        terminal_hang_up(op);
        retained_mark_collected(op);
    } else if (action == CONTROL_SIGNAL && pid > 1)
        kill(pid, (int)argument);
    else if (action == CONTROL_SIGNAL_GROUP && pid > 1)
        kill(-(terminal_foreground(op) ?: pid), (int)argument);
}

/*
 * Open the command's streams, and fill `ends` with the child's ends of them. The input stays -1 if
 * there is none, and the error output stays -1 if it shares the standard output.
 */
static int open_streams(struct op *op, const struct command_settings *settings, uint32_t size,
                        int ends[3])
{
    if (settings->flags & OP_TERMINAL) {
        if ((ends[1] = terminal_open(op, size, settings->limits)) < 0)
            op->result.failure = FAILURE_FILE; /* the sandbox can use up its terminals */
        return ends[1];
    }
    if (settings->flags & OP_INPUT)
        PASS(ends[0] = op_open_input(op));
    PASS(ends[1] = op_open_output(op, 0, settings->limits));
    if (!(settings->flags & OP_MERGE_STDERR))
        PASS(ends[2] = op_open_output(op, 1, settings->limits));
    return 0;
}

static void start(struct command *command, const struct command_settings *settings,
                  struct child *child, uint32_t size, struct bytes input)
{
    struct op *op = &command->op;
    command->process = (struct process){.op = op, .ended = on_ended};
    uint64_t launched = now_ns();
    int ends[3] = {-1, -1, -1}, status = open_streams(op, settings, size, ends);
    if (status >= 0) {
        child->stdio[0] = child->terminal ? ends[1] : ends[0];
        child->stdio[1] = ends[1];
        child->stdio[2] = ends[2] < 0 ? ends[1] : ends[2];
        status = process_start(&command->process, child);
    }
    for (size_t i = 0; i < COUNT(ends); i++)
        close_fd(&ends[i]);
    if (status < 0) {
        op_fail(op, op->result.failure ?: FAILURE_PLATFORM, -status);
        return;
    }
    if (settings->flags & OP_INIT)
        init = command;
    if (main_process_has_id(op->id) || command == init)
        main_process_set(command->process.pid);
    clock_start(&command->clock, op, command->process.cgroup, launched, settings->timeout_ms,
                on_timeout);
    op_begin_input(op, input, settings->flags);
}

struct command_settings command_take_settings(struct fields *fields)
{
    struct command_settings settings;
    struct output_limits *limits = &settings.limits;
    settings.flags = take_u32(fields);
    settings.timeout_ms = take_u64(fields);
    limits->head = take_u64(fields);
    limits->tail = take_u64(fields);
    limits->lossless = settings.flags & OP_LOSSLESS;
    fields->bad |= settings.timeout_ms > MAX_TIMEOUT_MS || limits->head > MAX_RETAINED_OUTPUT ||
                   limits->tail > MAX_RETAINED_OUTPUT ||
                   (limits->lossless && (limits->head || !limits->tail));
    return settings;
}

bool command_start(const uint8_t id[AETHER_ID_SIZE], struct fields *fields)
{
    static const struct op_kind kind = {.kill = kill_command, .control = control};

    struct command_settings settings = command_take_settings(fields);
    uint32_t size = take_u32(fields);
    struct child child = child_take(fields, settings.flags);
    struct bytes input = take_bytes(fields);
    if (!fields->bad) {
        struct command *command = op_new(id, &kind, sizeof *command);
        if (settings.flags & (init ? OP_INIT : OP_NEEDS_INIT))
            op_fail(&command->op, FAILURE_FILE, init ? EBUSY : ESRCH);
        else if (!(settings.flags & OP_RETAIN) ||
                 retained_add(&command->op, child.argv + 1, settings.flags))
            start(command, &settings, &child, size, input);
    }
    child_free(&child);
    return !fields->bad;
}
