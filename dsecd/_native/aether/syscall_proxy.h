/*
 * Makes a system call in a sandbox's stead, in a child process that is under the sandbox's limits.
 * So the sandbox pays for what the call allocates, and the event loop never waits for it.
 */
#pragma once

#include "call.h"

/* It runs in a copy of aether, so it neither allocates nor takes a lock. Returns the call's result. */
typedef int proxied_function(const struct call *call, int argument);

/* Answers the call with what `work` returns. */
void syscall_proxy_start(const struct call *call, proxied_function *work, int argument);

/* Call this for each child that has ended and is no command's process. */
void syscall_proxy_note_exit(pid_t pid);
