/*
 * Makes a system call on a sandbox's behalf, in a child process that is under the sandbox's limits.
 * So the sandbox pays for what the call allocates, and the event loop never waits for it.
 */
#pragma once

#include "call.h"

/*
 * The work that a proxy does, which returns the call's result. It runs in a fork of aether, which
 * has threads, so it must neither allocate nor take a lock.
 */
typedef int proxied_function(const struct call *call, int argument);

/* Run `work` in a new proxy, and answer the call with what it returns. */
void syscall_proxy_start(const struct call *call, proxied_function *work, int argument);

/* Fail the call of a proxy that has died. Call this for each reaped child that is no command. */
void syscall_proxy_note_exit(pid_t pid);
