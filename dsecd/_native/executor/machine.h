/*
 * Shows a call a machine of its own size, so that it starts only as many workers, and takes only as
 * large a heap, as its memory limit can hold.
 *
 * Programs learn the size from files, whose texts the daemon sends, and from two system calls,
 * which a seccomp filter hands to the executor. The CPUs are only a number: the call is not pinned,
 * and runs on whichever real ones are free.
 */
#pragma once

#include "messages.h"

/* This directory has the files that each jail mounts on those of the same names in /proc. */
#define MACHINE_DIRECTORY "/sys/fs/.machine"

/* Mount the files, which are still empty, in the namespace that all jails are copies of. */
int machine_mount(void);

/* Take the size from a request, and read the files that follow it from the daemon. */
int machine_resize(const struct executor_request *request);

/* In the fork server, add the seccomp filter, and send its listener over the socket. */
int machine_confine(int socket);

/*
 * In the executor, receive that listener, and start a thread that answers it. It takes a thread
 * because a call can keep a write to its memory waiting, and its timeout must not wait too. Call
 * this before `outputs_init`.
 */
int machine_listen(int socket);
