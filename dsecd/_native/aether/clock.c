/* Samples a running command's waits, and decides when its time is up. */
#include "clock.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/param.h>
#include <time.h>

#include "channel.h"
#include "common/scope.h"
#include "common/starvation.h"
#include "events.h"
#include "machine.h"

/*
 * When a command ends while others hold its output open, they get this long to close it, and longer
 * if they are kept waiting for a CPU. A filter such as `exec > >(tee log)` is still passing on the
 * last lines, whereas a background server never closes it.
 */
#define OUTPUT_TIMEOUT (100 * SCALED_MILLISECOND)

#define SHORTEST_INTERVAL (20 * MILLISECOND)
#define LONGEST_INTERVAL (500 * MILLISECOND)
/* A shorter wait is ordinary latency. dsecd/faults/decision.py has the same figure. */
#define MIN_STALL (1000 * MILLISECOND)
#define MIN_RUN (MILLISECOND / 10)

#define ANSWER_INTERVAL (10 * MILLISECOND)
#define MAX_ANSWER_POLLS 100 /* the daemon may be away */

int clock_is_in_guest;
static uint64_t credit_ns, host_answers;

void clock_give_credit(uint64_t nanoseconds, bool is_answer)
{
    credit_ns += nanoseconds;
    host_answers += is_answer;
}

/* Return how long aether itself has waited for a CPU since the last call. */
static uint64_t own_wait_for_cpu_ns(void)
{
    static unsigned long long before;
    unsigned long long total = before;
    char text[128] = {0};
    scoped_fd fd = open("/proc/self/schedstat", O_RDONLY | O_CLOEXEC);
    if (read(fd, text, sizeof text - 1) > 0)
        sscanf(text, "%*u %llu", &total);
    uint64_t waited = total - before;
    before = total;
    return waited;
}

/*
 * Return whether a SIGCONT from the host is pending. The kernel gives 0 as the sender of a signal
 * that comes from outside the pid namespace.
 */
static bool was_continued_from_outside(void)
{
    sigset_t set;
    siginfo_t signal;
    sigemptyset(&set);
    sigaddset(&set, SIGCONT);
    return sigtimedwait(&set, &signal, &(struct timespec){0}) > 0 && signal.si_code == SI_USER &&
           signal.si_pid == 0;
}

/*
 * Record a stall of aether itself, which shows as a late sample. A sandbox may be able to delay
 * aether, by holding a pipe's lock or by keeping its CPU busy. So only two kinds of delay count:
 * oversleeping that was no wait for a CPU, and a stop that ended with a SIGCONT from the host.
 */
static void note_own_stall(struct clock *clock, uint64_t now)
{
    static uint64_t judged_at, verdict_ns; /* the clocks of all commands see the same stall */
    uint64_t overslept = loop_overslept_ns() - clock->seen.overslept_ns;
    clock->seen.overslept_ns += overslept;
    if (now < clock->timer.deadline + MIN_STALL)
        return;
    bool was_stopped = was_continued_from_outside();
    if (was_stopped || judged_at < clock->timer.deadline + MIN_STALL) {
        uint64_t for_cpu = own_wait_for_cpu_ns();
        verdict_ns =
            was_stopped ? now - clock->timer.deadline : overslept - MIN(overslept, for_cpu);
        judged_at = now;
    }
    struct op_waits *waits = &clock->op->result.waits;
    waits->aether_stalled_ns = MAX(waits->aether_stalled_ns, verdict_ns);
}

/*
 * Track one kind of wait. If a process runs while a long wait still goes on, the program may have
 * given up on what it waited for, so that moment is stored in `moved_on_at`.
 */
static void follow_wait(const struct clock *clock, bool is_waiting, bool has_run, uint64_t *since,
                        uint64_t *moved_on_at)
{
    if (!is_waiting)
        *since = 0;
    else if (!*since)
        *since = clock->last_sampled;
    if (is_waiting && has_run && !*moved_on_at && now_ns() - *since >= MIN_STALL)
        *moved_on_at = monotonic_ns();
}

static bool has_long_waited_for_io(const struct clock *clock, uint64_t now)
{
    return clock->io_waiting_since && now - clock->io_waiting_since >= MIN_STALL;
}

/* Record that standing still excuses no stall during this command. */
static void note_held_up_process(struct clock *clock)
{
    clock->op->result.waits.io_moved_on_at = clock->monotonic_start;
}

/*
 * A process outside the command may be held up too. It can then miss a deadline of its own, even
 * after the command has ended, and its failure shows in no result. Such a process either waits for
 * I/O itself, or waits behind the command, as for a lock, and runs at the very end of the wait.
 */
static void follow_other_processes(struct clock *clock, uint64_t now)
{
    if (!clock->io_waiting_since)
        return;
    uint64_t cpu_ns = cgroup_others_cpu_ns(clock->cgroup);
    uint64_t io_ns = cgroup_others_io_wait_ns(clock->cgroup);
    bool has_waited = io_ns != clock->seen.others_io_ns || io_ns == CGROUP_UNKNOWN;
    bool has_woken = cpu_ns != clock->seen.others_cpu_ns && has_long_waited_for_io(clock, now);
    bool is_first_sample = clock->io_waiting_since == clock->last_sampled;
    if (!is_first_sample && (has_waited || has_woken))
        note_held_up_process(clock);
    clock->seen.others_cpu_ns = cpu_ns;
    clock->seen.others_io_ns = io_ns;
}

void clock_note_leftovers(struct clock *clock, pid_t main_process)
{
    bool may_have_waited =
        clock->op->result.waits.io_ns >= MIN_STALL || clock->seen.io_ns == CGROUP_UNKNOWN;
    if (may_have_waited && cgroup_signal_others(clock->cgroup, main_process, 0))
        note_held_up_process(clock);
}

/*
 * Account for an interval in which the command may have waited for the daemon to send its input or
 * take its output.
 */
static void sample_daemon(struct clock *clock, uint64_t interval)
{
    struct op *op = clock->op;
    uint64_t bytes_moved = op_bytes_moved(op);
    bool needs_daemon = op_needs_daemon(op);
    bool is_waiting = needs_daemon && bytes_moved == clock->seen.bytes_moved;
    clock->seen.bytes_moved = bytes_moved;
    /* Only the command itself waits for the daemon. The figure is a difference, and not exact. */
    uint64_t cpu_ns = needs_daemon ? cgroup_command_cpu_ns(clock->cgroup) : 0;
    bool has_run = clock->seen.command_cpu_ns && cpu_ns > clock->seen.command_cpu_ns + MIN_RUN;
    clock->seen.command_cpu_ns = cpu_ns;
    if (needs_daemon && op_has_lost_daemon(op))
        clock->without_daemon_ns += interval;
    else if (is_waiting)
        op->result.waits.daemon_ns += interval;
    follow_wait(clock, is_waiting, has_run, &clock->daemon_waiting_since,
                &op->result.waits.daemon_moved_on_at);
}

static void sample(struct clock *clock)
{
    struct op_waits *waits = &clock->op->result.waits;
    uint64_t now = now_ns(), cpu_ns = cgroup_sandbox_cpu_ns(), io_ns = cgroup_sandbox_io_wait_ns();
    note_own_stall(clock, now);
    machine_refresh();
    if (clock->has_sampled) {
        bool has_run = cpu_ns != clock->seen.cpu_ns;
        waits->io_ns += io_ns - clock->seen.io_ns;
        /* With no pressure accounting, the command may have been waiting all the time. */
        bool waits_for_io = io_ns != clock->seen.io_ns || io_ns == CGROUP_UNKNOWN;
        follow_wait(clock, waits_for_io, has_run, &clock->io_waiting_since, &waits->io_moved_on_at);
        follow_other_processes(clock, now);
        sample_daemon(clock, now - clock->last_sampled);
    } else {
        clock->has_sampled = true;
        clock->first_sampled = now;
        clock->seen.first_cpu_ns = cpu_ns;
    }
    clock->stalled_ns = cgroup_sample_cpu_wait(clock->cgroup, &clock->cpu_wait, cpu_ns);
    clock->seen.cpu_ns = cpu_ns;
    clock->seen.io_ns = io_ns;
    clock->last_sampled = now;
}

/*
 * Ask the host for all the credit that is due, and return whether its answer is still awaited. A
 * guest that has just been kept off its CPU sees its time run out before it hears of that wait, so
 * it asks before it ends a command.
 */
static bool is_waiting_for_host(struct clock *clock)
{
    if (!clock->answer_polls++) {
        clock->seen.host_answers = host_answers;
        events_add(EVENT_TIME_IS_UP);
    }
    return host_answers == clock->seen.host_answers && clock->answer_polls <= MAX_ANSWER_POLLS;
}

/* Return the time that the command has left, or 0 once it is to be ended. */
static uint64_t time_left(struct clock *clock, uint64_t now)
{
    uint64_t wall = now - clock->started - clock->without_daemon_ns;
    uint64_t uncounted =
        uncounted_ns(now - clock->first_sampled, clock->seen.cpu_ns - clock->seen.first_cpu_ns,
                     clock->stalled_ns);
    uint64_t counted = wall - MIN(wall, uncounted);
    /*
     * For a guest, the time in which the host kept it waiting did not pass at all. Only the host
     * can say whether that was starvation, and it then gives no more credit. The host's waits have
     * stretched the guest's own too, so all is scaled, and not subtracted a second time.
     */
    uint64_t credit = MIN(wall, credit_ns - clock->seen.credit_ns);
    if (credit) {
        counted = (uint64_t)((double)counted * (double)(wall - credit) / (double)wall);
        wall -= credit;
    }
    if (counted < clock->timeout_ns) {
        clock->op->result.waits.was_starved = is_starved(wall, counted, clock->timeout_ns);
        clock->answer_polls = 0;
        return clock->op->result.waits.was_starved ? 0 : clock->timeout_ns - counted;
    }
    return clock_is_in_guest && is_waiting_for_host(clock) ? ANSWER_INTERVAL : 0;
}

static uint64_t next_interval(const struct clock *clock, uint64_t now)
{
    /*
     * The host measures a guest's waits. Frequent samples by the wall clock could use up all the
     * CPU time that a starved guest gets.
     */
    if (clock_is_in_guest)
        return 2 * LONGEST_INTERVAL;
    if (clock->cpu_wait.is_under_pressure)
        return cpu_wait_next_interval(&clock->cpu_wait, now);
    /* A program that gives up just before a stall ends must not look as if the end had woken it. */
    if (has_long_waited_for_io(clock, now) && !clock->op->result.waits.io_moved_on_at)
        return SHORTEST_INTERVAL;
    uint64_t interval = MIN((now - clock->started) / 8, LONGEST_INTERVAL);
    if (clock->timeout_ns)
        interval = MIN(interval, clock->timeout_ns / 20);
    return MAX(interval, SHORTEST_INTERVAL);
}

static void on_timer(struct timer *timer)
{
    struct clock *clock = OWNER(timer, struct clock, timer);
    if (!clock->answer_polls)
        sample(clock);
    if (!clock->op->result.waits.are_measured)
        return; /* that one sample is the baseline for `stalled_ns` */
    uint64_t now = now_ns();
    note_own_stall(clock, now); /* aether may have been stopped in the middle of that sample */
    uint64_t left = clock->timeout_ns ? time_left(clock, now) : UINT64_MAX;
    if (!left) {
        clock->is_running = false;
        clock->timed_out(clock);
        return;
    }
    if (clock->cpu_wait.is_under_pressure) /* or the rest would pass in ever smaller steps */
        left = MAX(left, SHORTEST_INTERVAL);
    timer_set(timer, now + MIN(next_interval(clock, now), left));
}

void clock_start(struct clock *clock, struct op *op, struct cgroup *cgroup, uint64_t launched,
                 uint64_t timeout_ms, void (*timed_out)(struct clock *clock))
{
    *clock = (struct clock){
        .timer.expired = on_timer,
        .op = op,
        .cgroup = cgroup,
        .timed_out = timed_out,
        .is_running = true,
        .started = now_ns(),
        .monotonic_start = monotonic_ns(),
        .timeout_ns = timeout_ms * MILLISECOND,
        .seen = {.credit_ns = credit_ns, .overslept_ns = loop_overslept_ns()},
    };
    machine_refresh();
    op->result.waits.are_measured = !op->retained || timeout_ms;
    timer_set(&clock->timer,
              launched + MIN(SHORTEST_INTERVAL, clock->timeout_ns ?: SHORTEST_INTERVAL));
}

void clock_stop(struct clock *clock)
{
    if (!clock->is_running)
        return;
    clock->is_running = false;
    timer_cancel(&clock->timer);
    if (clock->has_sampled)
        sample(clock);
    else
        note_own_stall(clock, now_ns());
}

bool clock_has_time_for_output(struct clock *clock, uint64_t ended)
{
    uint64_t waited = now_ns() - ended, cpu_ns = cgroup_command_cpu_ns(clock->cgroup);
    clock->cpu_at_end_ns = clock->cpu_at_end_ns ?: cpu_ns;
    if (waited < OUTPUT_TIMEOUT)
        return true;
    return waited < 20 * OUTPUT_TIMEOUT && cpu_ns - clock->cpu_at_end_ns < OUTPUT_TIMEOUT / 2 &&
           cgroup_has_runnable_thread(clock->cgroup);
}
