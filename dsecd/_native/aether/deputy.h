/*
 * Makes a system call in a sandbox's stead, in a child process that is under the sandbox's limits.
 * So the sandbox pays for what the call allocates, and the event loop never waits for it.
 */
#pragma once

#include "call.h"

/* It runs in a copy of aether, so it neither allocates nor takes a lock. Returns the call's result. */
typedef int deputy_function(const struct call *call, int argument);

/* Answers the call with what `work` returns. */
void deputy_start(const struct call *call, deputy_function *work, int argument);

/* Call this for each child that has ended and is no command's process. */
void deputy_note_exit(pid_t pid);
