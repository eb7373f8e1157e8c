/*
 * The clock of a running command.
 *
 * It enforces the timeout, leaving out the time in which the command waited for a CPU or for an
 * absent daemon. It also measures the command's other waits, from which the daemon decides whether
 * an outage has spoilt the result.
 *
 * The clock samples the sandbox's cgroups: not at all in a command's first 20 ms, and ever less
 * often after that.
 */
#pragma once

#include "cgroup_usage.h"
#include "op.h"

struct clock {
    struct timer timer;
    struct op *op;
    struct cgroup *cgroup;
    void (*timed_out)(struct clock *clock);
    bool is_running, has_sampled;
    unsigned answer_polls;
    uint64_t started, timeout_ns; /* a timeout of 0 stands for none */
    uint64_t monotonic_start;     /* `started`, on the clock that also runs in a pause */
    uint64_t first_sampled, last_sampled;
    uint64_t without_daemon_ns, stalled_ns;
    struct cpu_wait cpu_wait;
    uint64_t io_waiting_since, daemon_waiting_since; /* 0 while the command does not wait */
    uint64_t cpu_at_end_ns; /* the command's CPU time when the wait for its output began, or 0 */
    struct {
        uint64_t first_cpu_ns, cpu_ns, command_cpu_ns, io_ns, bytes_moved, overslept_ns;
        uint64_t credit_ns, host_answers, others_cpu_ns, others_io_ns;
    } seen;
};

/*
 * Start the clock of a command that has just been set going. `launched` is a time from before that,
 * so that a stall of aether in between is noticed. A retained operation with no timeout is sampled
 * only once, so that an idle sandbox has no timer.
 */
void clock_start(struct clock *clock, struct op *op, struct cgroup *cgroup, uint64_t launched,
                 uint64_t timeout_ms, void (*timed_out)(struct clock *clock));

/* Stop the clock, if it is running, and complete the operation's `result.waits`. */
void clock_stop(struct clock *clock);

/*
 * In a VM, only the host can tell how long the guest waited for a CPU. The daemon sends that time
 * as credit, now and then and in answer to EVENT_TIME_IS_UP, and all timeouts leave it out.
 */
extern int clock_is_in_guest;
void clock_give_credit(uint64_t nanoseconds, bool is_answer);

/*
 * Call this when a command has ended. Whatever it leaves running may have shared its waits for I/O,
 * and may yet fail of them.
 */
void clock_note_leftovers(struct clock *clock, pid_t main_process);

/* Return whether to wait longer for the output of a command that ended at the time `ended`. */
bool clock_has_time_for_output(struct clock *clock, uint64_t ended);
