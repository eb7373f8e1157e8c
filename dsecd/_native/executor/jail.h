/*
 * A jail is what one call has to itself: pid, mount and IPC namespaces, scratch space and
 * terminals. The executor moves into each new jail to set it up, so plain paths lead to the call's
 * files.
 */
#pragma once

#include <sys/types.h>

#define WORK_DIRECTORY "/tmp/work"

enum { PID_NAMESPACE, MOUNT_NAMESPACE, IPC_NAMESPACE, NETWORK_NAMESPACE, NAMESPACE_COUNT };

extern int jail_namespaces[NAMESPACE_COUNT];

/*
 * Prepare for making jails. `masks` are the paths to cover in each jail's /proc. The executor is
 * afterwards in a jail for the fork server, which shares the executor's pid namespace.
 */
int jail_init(char **masks);

/* Leave the last jail, which destroys it, and enter a new one. */
int jail_open(void);

/* Kill the jail's PID 1, upon which the kernel kills all its other processes. */
void jail_kill(void);

/* Wait until the jail's processes have gone. The fork server must have reaped the call. */
void jail_await_empty(void);
