/*
 * A room is what one call has to itself: pid, mount and IPC namespaces, scratch space and terminals.
 * The lane moves into each new room to furnish it, so plain paths lead to the call's files.
 */
#pragma once

#include <sys/types.h>

#define WORK_FOLDER "/tmp/work"

enum { PID_NAMESPACE, MOUNT_NAMESPACE, IPC_NAMESPACE, NETWORK_NAMESPACE, NAMESPACE_COUNT };

extern int room_namespaces[NAMESPACE_COUNT];

/* `masks` are paths in /proc. The lane is then in a room for the parent, with its own pids. */
int room_init(char **masks);

/* Leaves the last room, which ends it, for a new one. */
int room_open(void);

/* Starts the end of all its processes. */
void room_kill(void);

/* Returns once they have gone. The parent must have reaped the call. */
void room_await_empty(void);
