/*
 * Keeps `splice` and `sendfile` from freezing aether.
 *
 * When one of these waits for a socket or a terminal, it holds the lock of the pipe at its other
 * end. If that is a command's input or output, aether's next use of the pipe waits for the lock,
 * where no signal reaches it, and timeouts would wait too. So a thread watches the event loop. When
 * that is stuck, the thread freezes the commands for a moment. Their calls are interrupted, which
 * frees the lock, and the kernel starts them again when they are thawed.
 *
 * The thread starts at the sandbox's first such call. It has no timer while the loop sleeps.
 */
#pragma once

/* `commands` is the folder that holds the commands' cgroups. */
void pipe_guard_init(int commands);

/* Returns 0 if the guard runs now, or a negative errno. */
int pipe_guard_start(void);
