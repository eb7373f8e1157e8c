/*
 * Follows a session's shell with ptrace while one of its commands is being ended.
 *
 * A shell cannot tell a `$(...)` that was killed from one that finished, and most shells run no
 * trap until they have run the command around it. So aether has to know what the shell is waiting
 * for before it ends any of the shell's children, and has to stop the shell if it goes on with its
 * command afterwards. The shell cannot pass a system call until aether has seen it, so neither
 * depends on timing.
 */
#pragma once

#include "process.h"

struct shell_trace {
    struct process *shell;
    bool is_attached;
    bool is_wanted;         /* if false, the shell is detached at its next stop */
    bool forbids_effects;   /* the shell is killed if it tries to go on with its command */
    uint64_t call;          /* the number of the system call that the shell entered last */
    uint64_t waiting_since; /* when it began to wait for a child, or 0 */
    enum { READ_NONE, READ_INTERRUPTED, READ_SIGNALLED } read_state;
};

/*
 * Start to trace the shell. It is killed if it goes back to a read that ABANDON_SIGNAL has
 * interrupted without running its trap, as dash and BusyBox do within a substitution.
 *
 * The kernel refuses if something else traces the shell. `waiting_since` then stays 0, as it does
 * for a 32-bit shell, whose system calls have other numbers.
 */
void shell_trace_start(struct shell_trace *trace, struct process *shell);

/* Handle one ptrace stop of the shell, as waitpid reported it. */
void shell_trace_handle_stop(struct shell_trace *trace, int wait_status);

/* Stop tracing. ptrace can detach only from a stopped process, so this interrupts the shell. */
void shell_trace_end(struct shell_trace *trace);
