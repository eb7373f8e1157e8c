/*
 * Shows a call a machine of its own size, so that it starts as many workers, and takes as large a
 * heap, as its memory limit can hold.
 *
 * Programs learn the size from files, whose texts the daemon sends, and from two system calls,
 * which a seccomp filter hands to the executor. The CPUs are only a number: the call is not pinned,
 * and runs on whichever real ones are free.
 */
#pragma once

#include "messages.h"

/* The folder with the files that each jail mounts on those of the same names in /proc. */
#define MACHINE_FOLDER "/sys/fs/.machine"

/* Mounts the files, which are still empty, in the namespace that all rooms are copies of. */
int machine_mount(void);

/* Takes the size from a request, and the files that follow it from the daemon. */
int machine_resize(const struct executor_request *request);

/* In the parent: adds the filter, and sends its listener over the socket. */
int machine_confine(int socket);

/*
 * In the executor: receives that listener, and starts a thread that answers it. A call can keep a write
 * to its memory waiting, and its timeout must not wait with it. Call this before `outputs_init`.
 */
int machine_listen(int socket);
