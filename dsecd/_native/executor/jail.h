/*
 * A jail is what one call has to itself: pid, mount and IPC namespaces, scratch space and terminals.
 * The executor moves into each new jail to furnish it, so plain paths lead to the call's files.
 */
#pragma once

#include <sys/types.h>

#define WORK_FOLDER "/tmp/work"

enum { PID_NAMESPACE, MOUNT_NAMESPACE, IPC_NAMESPACE, NETWORK_NAMESPACE, NAMESPACE_COUNT };

extern int jail_namespaces[NAMESPACE_COUNT];

/* `masks` are paths in /proc. The executor is then in a jail for the parent, with its own pids. */
int jail_init(char **masks);

/* Leaves the last jail, which ends it, for a new one. */
int jail_open(void);

/* Starts the end of all its processes. */
void jail_kill(void);

/* Returns once they have gone. The parent must have reaped the call. */
void jail_await_empty(void);
