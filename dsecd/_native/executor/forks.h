/*
 * The parent forks each call, and says how it ended. It is the image's own Python, which loads
 * this as a library, or for other programs a copy of the executor.
 *
 *   1. It says that it is ready, with an empty `struct fork_report`.
 *   2. It gets a byte, with `CALL_DESCRIPTORS`, and forks into the jail.
 *   3. The child gives up all privilege, sends a byte on its line, and waits for a message there:
 *      a uint64_t size for its stack, and its arguments. It answers only if exec fails, with errno.
 *   4. The parent sends `struct fork_report`, and goes back to 2.
 */
#pragma once

#include <stdint.h>
#include <sys/socket.h>

#include "jail.h"

#define SERVER_CHANNEL 3
#define FORKS_LIBRARY 4 /* a descriptor, for Python */

/* The three standard ones and the line come before the namespaces. */
enum { CALL_SOCKET = 3, CALL_NAMESPACES, CALL_DESCRIPTORS = CALL_NAMESPACES + NAMESPACE_COUNT };

struct fork_report {
    uint32_t wait_status, exec_error;
    uint64_t peak_kib;
};

union rights {
    struct cmsghdr header;
    char space[CMSG_SPACE(sizeof(int) * CALL_DESCRIPTORS)];
};

#define MESSAGE_WITH(rights)                                                          \
    (struct msghdr){.msg_iov = &(struct iovec){(char[1]){0}, 1}, .msg_iovlen = 1, \
                    .msg_control = &(rights), .msg_controllen = sizeof(rights)}

/* Returns only in each child, before it has sent its byte, with its line. */
int fork_calls(void);
