/*
 * Keeps `splice` and `sendfile` from hanging aether.
 *
 * When one of these waits for a socket or a terminal, the kernel holds the lock of the pipe at its
 * other end. If that pipe is a command's input or output, aether's next use of it waits for the
 * lock, where no signal reaches it, and timeouts would wait too. So a watchdog thread watches the
 * event loop. When the loop is stuck, the thread freezes the commands for a moment. That interrupts
 * their calls, which frees the lock, and the kernel restarts the calls when the commands are
 * thawed.
 *
 * The thread starts at the sandbox's first such call. It has no timer while the loop sleeps.
 */
#pragma once

/* Remember `commands`, the directory that holds the commands' cgroups. */
void pipe_guard_init(int commands);

/* Start the watchdog, unless it runs already. Return 0 or a negative errno. */
int pipe_guard_start(void);
