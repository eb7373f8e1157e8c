/*
 * The loop of the fork server, which forks each function call and reports how it ended.
 *
 * The fork server is the image's own Python, which loads this code as a library, or for other
 * programs a copy of the executor. Its protocol with the executor is:
 *
 *   1. The server says that it is ready, with an empty `struct fork_report`.
 *   2. It gets a byte with CALL_DESCRIPTORS descriptors, and forks into the jail.
 *   3. The child gives up all privilege, sends a byte on the call's socket, and waits for a
 *      message there: a uint64_t size for its stack, and its arguments. It answers only if exec
 *      fails, with the errno.
 *   4. The server sends a `struct fork_report`, and goes back to 2.
 */
#pragma once

#include <stdint.h>
#include <sys/socket.h>

#include "jail.h"

#define SERVER_CHANNEL 3
#define FORKS_LIBRARY 4 /* the descriptor from which Python loads the library */

/* The descriptors of a call are the three standard ones, its socket, and then the namespaces. */
enum { CALL_SOCKET = 3, CALL_NAMESPACES, CALL_DESCRIPTORS = CALL_NAMESPACES + NAMESPACE_COUNT };

struct fork_report {
    uint32_t wait_status, exec_error;
    uint64_t peak_kib;
};

union rights {
    struct cmsghdr header;
    char space[CMSG_SPACE(sizeof(int) * CALL_DESCRIPTORS)];
};

/* A message of one byte that carries the descriptors in a `union rights`. */
#define MESSAGE_WITH(rights)                                                      \
    (struct msghdr){.msg_iov = &(struct iovec){(char[1]){0}, 1}, .msg_iovlen = 1, \
                    .msg_control = &(rights), .msg_controllen = sizeof(rights)}

/*
 * Serve calls for ever. This returns only in each child, before it has sent its byte, and gives the
 * call's socket.
 */
int fork_calls(void);
