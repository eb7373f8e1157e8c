/*
 * Queues a session's commands, and ends one without ending the shell.
 *
 * An exec goes through these phases, and `advance` polls it in each but the first:
 *
 *   QUEUED        it waits for the commands before it
 *   RUNNING       the shell has it, and has not reported its end
 *   FINISHING     the shell has reported; what it left running is being moved aside
 *   INTERRUPTING  its processes get SIGINT, and a moment to end by themselves
 *   KILLING       its processes are killed, and the shell is asked to abandon it
 *
 * docs/internals.md explains why ending a command takes such care.
 */
#include "session.h"

#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

#include "clock.h"
#include "command.h"
#include "common/scope.h"
#include "process.h"
#include "retained.h"
#include "shell.h"
#include "shell_trace.h"

/* After SIGINT, an interrupted command has this long to end by itself. */
#define INTERRUPT_TIMEOUT (1000 * SCALED_MILLISECOND)
/*
 * A child that the shell waits for gets this long to exit by itself. Most programs close their
 * output just before they exit, and ending a substitution at that moment would cost the session.
 */
#define CHILD_EXIT_GRACE (20 * SCALED_MILLISECOND)
/*
 * A busy shell is asked again to abandon its command each time that it has used this much CPU time.
 */
#define SIGNAL_AGAIN_AFTER (10 * SCALED_MILLISECOND)
/* A shell that has not answered this long after its command's last process is killed. */
#define SHELL_TIMEOUT (3000 * SCALED_MILLISECOND)

struct session {
    struct op op;
    struct process process;
    struct shell shell;
    struct shell_trace trace;
    struct exec *queue; /* the first exec is the one that runs */
    bool has_background, is_over;
};

struct exec {
    struct op op;
    struct exec *next;
    struct session *session;
    struct command_settings settings;
    char *text;
    struct fifo input;
    enum { QUEUED, RUNNING, FINISHING, INTERRUPTING, KILLING } phase;
    uint64_t started, ended, phase_began, last_seen_others;
    uint64_t shell_cpu_ns;     /* the shell's CPU time when it was asked to abandon the command */
    uint64_t signalled_cpu_ns; /* the same, when it was last asked again */
    bool may_end_others, has_frozen;
    struct clock clock;
    struct timer poll;
};

static void begin_next(struct session *session);

static void enter_phase(struct exec *exec, int phase)
{
    exec->phase = phase;
    exec->phase_began = exec->last_seen_others = now_ns();
    exec->ended = exec->ended ?: exec->phase_began;
    clock_stop(&exec->clock);
}

static void finish(struct exec *exec)
{
    struct session *session = exec->session;
    if (exec->phase != QUEUED) {
        exec->op.result.duration_ns = (exec->ended ?: now_ns()) - exec->started;
        process_account(&session->process, &exec->op.result);
    }
    UNLINK(session->queue, exec);
    clock_stop(&exec->clock);
    timer_cancel(&exec->poll);
    fifo_unlink(&exec->input);
    free(exec->text);
    op_finish(&exec->op);
}

static void fail(struct exec *exec, enum failure failure, int error)
{
    exec->op.result.failure = failure;
    exec->op.result.error = error;
    finish(exec);
}

static size_t signal_others(const struct session *session, int number)
{
    return cgroup_signal_others(session->process.cgroup, session->process.pid, number);
}

/*
 * Let whatever a finished command left running go on in the background, apart from later commands.
 * Return false if this has to be tried again later.
 */
static bool release_background(struct exec *exec)
{
    struct session *session = exec->session;
    if (!signal_others(session, 0))
        return true;
    clock_note_leftovers(&exec->clock, session->process.pid);
    if (clock_has_time_for_output(&exec->clock, exec->phase_began))
        return false;
    op_end_output(&exec->op);
    uint64_t waited = now_ns() - exec->phase_began;
    if (!shell_renew_outputs(&session->shell, session->process.pid) && waited < SHELL_TIMEOUT)
        return false;
    session->has_background = true;
    for (int round = 0; round < 8; round++) /* they may fork meanwhile */
        if (!cgroup_move_to_background(session->process.cgroup, session->process.pid))
            break;
    return true;
}

/* Signal the shell to abandon its command, unless it has reported, and wake it if it is stopped. */
static void ask_to_abandon(const struct session *session)
{
    if (!session->shell.parts)
        kill(session->process.pid, ABANDON_SIGNAL);
    kill(session->process.pid, SIGCONT);
}

/*
 * Signal the command's processes while they are frozen, so that none of them sees another end and
 * acts on that.
 */
static void signal_others_at_once(const struct session *session, int number)
{
    cgroup_freeze(session->process.cgroup, true);
    signal_others(session, number);
    cgroup_freeze(session->process.cgroup, false);
}

/*
 * Keep asking the shell to abandon its command until it reports, and kill it if it does not. The
 * signal is repeated since the shell can miss one that comes as it goes to sleep, or before its
 * command has begun.
 */
static void await_report(struct exec *exec)
{
    struct session *session = exec->session;
    const struct process *shell = &session->process;
    uint64_t now = now_ns(), cpu_ns = process_cpu_ns(shell);
    bool is_runnable = process_is_runnable(shell);

    /* Time in which the shell waits for a CPU is not held against it. */
    if (is_runnable && now - exec->phase_began < KILL_TIMEOUT &&
        cpu_ns - exec->shell_cpu_ns < SHELL_TIMEOUT)
        exec->last_seen_others = now;
    if (!session->shell.parts && now - exec->last_seen_others > SHELL_TIMEOUT) {
        kill(shell->pid, SIGKILL);
        return;
    }
    /* Tracing is slow, and a shell that is busy, or still reading its command, needs none. */
    if (!session->shell.parts && !is_runnable && !exec->may_end_others &&
        !session->trace.is_wanted && !shell_is_between_commands(shell->pid))
        shell_trace_start(&session->trace, &session->process);
    bool may_have_missed_it = is_runnable ? cpu_ns - exec->signalled_cpu_ns > SIGNAL_AGAIN_AFTER
                                          : !session->trace.waiting_since;
    if (may_have_missed_it) {
        exec->signalled_cpu_ns = cpu_ns;
        ask_to_abandon(session);
    }
}

/*
 * Return whether the command's processes may be ended now.
 *
 * If they were ended while the shell reads a `$(...)`, it would run the surrounding command with a
 * part missing. So the shell must either have abandoned its command, or be waiting for a child to
 * exit. That child can still be a substitution that has closed its output, so from here on the
 * shell may do nothing more until it has reported.
 */
static bool may_end_others(struct exec *exec)
{
    struct session *session = exec->session;
    if (exec->may_end_others)
        return true;
    uint64_t waiting_since = session->trace.waiting_since;
    bool is_waiting = waiting_since && now_ns() - waiting_since > CHILD_EXIT_GRACE &&
                      !process_is_runnable(&session->process);
    if (!session->shell.parts && !is_waiting)
        return false;
    exec->may_end_others = true;
    exec->phase_began = exec->last_seen_others = now_ns();
    session->trace.forbids_effects = true;
    ask_to_abandon(session);
    if (exec->phase == INTERRUPTING)
        signal_others_at_once(session, SIGINT);
    return true;
}

/* Take the KILLING phase one step further, and return whether it is over. */
static bool kill_command(struct exec *exec)
{
    struct session *session = exec->session;
    op_end_output(&exec->op); /* leave out what the shell will say about the deaths */
    for (size_t i = 0; i < COUNT(session->shell.outputs); i++)
        output_skip(session->shell.outputs[i]);
    if (!may_end_others(exec)) {
        await_report(exec);
        return false;
    }

    /*
     * The processes stay frozen until all are gone, so that none forks, or acts on another's death.
     */
    uint64_t now = now_ns();
    bool others = signal_others(session, 0) && now - exec->phase_began < KILL_TIMEOUT;
    if (others != exec->has_frozen)
        cgroup_freeze(session->process.cgroup, exec->has_frozen = others);
    if (others) {
        signal_others(session, SIGKILL);
        exec->last_seen_others = now;
        return false;
    }
    await_report(exec);
    /* bash reports a job's death once it has seen it, which must not be in the next command. */
    bool unseen = session->shell.state.is_bash && now - exec->last_seen_others < SHELL_TIMEOUT &&
                  process_has_dying_child(&session->process);
    return !unseen && session->shell.parts;
}

/* Take the INTERRUPTING phase one step further, and return whether the command is over. */
static bool await_interrupted(struct exec *exec)
{
    struct session *session = exec->session;
    bool is_signalled = may_end_others(exec);
    bool quiet = is_signalled && session->shell.parts && !signal_others(session, 0);
    if (!quiet && (!is_signalled || now_ns() - exec->phase_began < INTERRUPT_TIMEOUT)) {
        await_report(exec);
        return false;
    }
    enter_phase(exec, KILLING);
    return kill_command(exec);
}

/*
 * Try to open the FIFO of the command's input. The kernel refuses a non-blocking writer until the
 * shell has opened it for reading. Later, each open also releases any program that is waiting to
 * open the FIFO, as /dev/stdin, after the input's end.
 */
static void open_input(struct exec *exec)
{
    struct input *input = &exec->op.input;
    scoped_fd fd = fifo_open(&exec->input, O_WRONLY);
    if (fd != -ENXIO && input->expected && exec->phase == RUNNING) {
        input->pipe.fd = fd < 0 ? -1 : take_fd(&fd);
        input->expected = false;
        op_push_input(&exec->op);
    }
}

/* Move the running exec on through its phases, and begin the next when it is over. */
static void advance(struct timer *poll)
{
    struct exec *exec = OWNER(poll, struct exec, poll);
    struct session *session = exec->session;
    if (!session->process.pid || session->process.killed)
        return; /* on_shell_ended follows */
    if (*exec->input.path)
        open_input(exec);
    if (exec->phase == RUNNING) {
        shell_ask_again(&session->shell);
        if (*exec->input.path)
            timer_poll(poll, exec->started);
        return;
    }
    bool over = exec->phase == FINISHING       ? release_background(exec)
                : exec->phase == INTERRUPTING ? await_interrupted(exec)
                                              : kill_command(exec);
    if (!over) {
        shell_ask_again(&session->shell);
        timer_poll(poll, exec->phase_began);
        return;
    }
    if (exec->phase == KILLING) {
        process_reap();
        shell_recover(&session->shell);
        session->shell.state.status = 128 + WTERMSIG(exec->op.result.wait_status);
    }
    finish(exec);
    begin_next(session);
}

static void on_reported(struct shell *shell)
{
    struct session *session = OWNER(shell, struct session, shell);
    struct exec *exec = session->queue;
    shell_trace_end(&session->trace);
    if (!exec)
        return;
    if (exec->phase == RUNNING) {
        exec->op.result.wait_status = W_EXITCODE(shell->state.status & 0xFF, 0);
        enter_phase(exec, FINISHING);
    }
    advance(&exec->poll);
}

/* Start to end an exec with the signal `number`, unless it is ending already. */
static void end(struct exec *exec, enum ending ending, int number)
{
    if (exec->phase > RUNNING)
        return;
    exec->op.result.ending = ending;
    exec->op.result.wait_status = number;
    if (exec->phase == QUEUED) {
        finish(exec);
        return;
    }
    enter_phase(exec, number == SIGINT ? INTERRUPTING : KILLING);
    exec->shell_cpu_ns = exec->signalled_cpu_ns = process_cpu_ns(&exec->session->process);
    if (number == SIGKILL)
        op_end_output(&exec->op);
    if (exec->session->process.pid)
        ask_to_abandon(exec->session);
    timer_set(&exec->poll, 0);
}

static void on_timeout(struct clock *clock)
{
    end(OWNER(clock, struct exec, clock), ENDED_BY_TIMEOUT, SIGKILL);
}

static void kill_exec(struct op *op)
{
    end(OWNER(op, struct exec, op), ENDED_BY_KILL, SIGKILL);
}

static void begin(struct exec *exec)
{
    struct session *session = exec->session;
    uint32_t flags = exec->settings.flags;
    int status = flags & OP_INPUT ? fifo_make(&exec->input) : 0;
    if (status < 0) {
        fail(exec, FAILURE_FILE, -status);
        return;
    }
    for (size_t i = 0; i < COUNT(exec->op.streams); i++) {
        struct output *output = &exec->op.streams[i].output;
        int fd = fcntl(session->shell.outputs[i], F_DUPFD_CLOEXEC, 0);
        output->undrained = true;
        if (session->has_background) /* drop what a filter has passed on since the last command */
            output_skip(fd);
        if ((status = fd < 0 ? -errno : output_open(output, fd, exec->settings.limits)) < 0) {
            fail(exec, FAILURE_PLATFORM, -status);
            return;
        }
    }
    if (session->has_background)
        cgroup_usage(session->process.cgroup);
    exec->phase = RUNNING;
    exec->started = now_ns();
    const char *input = flags & OP_INPUT ? exec->input.path : NULL;
    shell_run(&session->shell, exec->text, input, flags & OP_MERGE_STDERR);
    timer_set(&exec->poll, exec->started + (input ? 1 : 10) * MILLISECOND);
    clock_start(&exec->clock, &exec->op, session->process.cgroup, exec->started,
                exec->settings.timeout_ms, on_timeout);
}

static void begin_next(struct session *session)
{
    while (session->queue && session->queue->phase == QUEUED && session->process.pid)
        begin(session->queue);
}

/*
 * Fail the execs that are left. What the session's commands left running goes on until the session
 * is closed.
 */
static void on_shell_ended(struct process *process)
{
    struct session *session = OWNER(process, struct session, process);
    const struct op_result *result = &session->op.result;
    struct exec *last = session->queue;
    bool closed = process->killed;
    if (last && last->phase == RUNNING) {
        last->op.result.wait_status = result->wait_status;
        clock_stop(&last->clock);
        clock_note_leftovers(&last->clock, process->pid);
        if (!closed)
            enter_phase(last, FINISHING); /* no timeout or interrupt can end it now */
    }
    if (!closed && last && last->phase != QUEUED && !cgroup_is_empty(process->cgroup) &&
        clock_has_time_for_output(&last->clock, process->exited)) {
        timer_poll(&process->timer, process->exited); /* the timer calls this again */
        return;
    }
    session->is_over = true;
    for (struct exec *exec; (exec = session->queue);) {
        if (exec->phase == INTERRUPTING || exec->phase == KILLING)
            signal_others_at_once(session, SIGKILL);
        bool cut_short = exec->phase == QUEUED || (exec->phase == RUNNING && closed);
        fail(exec, cut_short ? FAILURE_SESSION_ENDED : FAILURE_NONE, 0);
    }
    /* The shell may have said why it could not start. */
    if (!session->shell.has_reported && !closed) {
        struct output_limits limits = {.head = PATH_MAX};
        output_open(&session->op.streams[1].output, take_fd(&session->shell.outputs[1]), limits);
    }
    shell_close(&session->shell);
    if (closed || cgroup_is_empty(process->cgroup)) {
        retained_mark_collected(&session->op);
        process_finish(process);
    }
}

static void on_shell_stopped(struct process *process, int wait_status)
{
    struct shell_trace *trace = &OWNER(process, struct session, process)->trace;
    if (trace->is_attached)
        shell_trace_handle_stop(trace, wait_status);
    else
        ptrace(PTRACE_DETACH, process->pid, NULL, NULL); /* it asked to be traced; decline */
}

static void kill_session(struct op *op)
{
    process_kill(&OWNER(op, struct session, op)->process);
}

static void control(struct op *op, enum control action, uint32_t argument)
{
    (void)argument;
    struct exec *exec = OWNER(op, struct session, op)->queue;
    if (action == CONTROL_INTERRUPT && exec)
        end(exec, ENDED_BY_KILL, SIGINT);
}

static const struct op_kind session_kind = {.kill = kill_session, .control = control};

static void start_shell(struct session *session, struct child *child)
{
    session->process = (struct process){
        .op = &session->op, .ended = on_shell_ended, .stopped = on_shell_stopped};
    session->shell.reported = on_reported;
    int status = shell_open(&session->shell, child);
    if (status == 0)
        status = process_start(&session->process, child);
    for (size_t i = 0; i < COUNT(child->stdio); i++)
        close_fd(&child->stdio[i]);
    if (status < 0) {
        shell_close(&session->shell);
        op_fail(&session->op, FAILURE_PLATFORM, -status);
    }
}

bool session_start(const uint8_t id[AETHER_ID_SIZE], struct fields *fields)
{
    struct child child = child_take(fields, OP_SHELL);
    if (!fields->bad) {
        struct session *session = op_new(id, &session_kind, sizeof *session);
        if (retained_add(&session->op, NULL, 0))
            start_shell(session, &child);
    }
    child_free(&child);
    return !fields->bad;
}

bool session_start_exec(const uint8_t id[AETHER_ID_SIZE], struct fields *fields)
{
    static const struct op_kind kind = {.kill = kill_exec};

    struct command_settings settings = command_take_settings(fields);
    struct op *op = op_find(take_id(fields));
    const char *text = take_text(fields);
    struct bytes input = take_bytes(fields);
    if (fields->bad)
        return false;

    struct exec *exec = op_new(id, &kind, sizeof *exec);
    struct session *session =
        op && op->kind == &session_kind ? OWNER(op, struct session, op) : NULL;
    if (!session || op->done || session->is_over) {
        op_fail(&exec->op, FAILURE_SESSION_ENDED, 0);
        return true;
    }
    exec->session = session;
    exec->settings = settings;
    exec->text = copy_text(text);
    exec->poll.expired = advance;
    exec->op.input.expected = settings.flags & OP_INPUT;
    op_begin_input(&exec->op, input, settings.flags);

    struct exec **last = &session->queue;
    while (*last)
        last = &(*last)->next;
    *last = exec;
    begin_next(session);
    return true;
}
