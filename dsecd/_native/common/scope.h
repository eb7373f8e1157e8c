/*
 * Descriptors that close when they go out of scope, and the error convention of all our C: a
 * function returns a negative errno when it fails.
 */
#pragma once

#include <errno.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* Return -errno from the calling function if a system call has failed. */
#define TRY(call)          \
    do {                   \
        if ((call) < 0)    \
            return -errno; \
    } while (0)

/* Return from the calling function if one of our own has returned a negative errno. */
#define PASS(call)             \
    do {                       \
        int passed_ = (call);  \
        if (passed_ < 0)       \
            return passed_;    \
    } while (0)

/* Close a descriptor if it is open, and set it to -1. This leaves errno as it is. */
static inline void close_fd(int *fd)
{
    if (*fd >= 0) {
        int saved = errno;
        close(*fd);
        errno = saved;
    }
    *fd = -1;
}

#define scoped_fd __attribute__((cleanup(close_fd))) int

/* Move a descriptor out of its scope, so that it stays open. */
static inline int take_fd(int *fd)
{
    int taken = *fd;
    *fd = -1;
    return taken;
}

/* Write all the data to a blocking descriptor. */
static inline int write_all(int fd, const void *data, size_t size)
{
    for (const char *next = data; size > 0;) {
        ssize_t done = write(fd, next, size);
        if (done < 0 && errno == EINTR)
            continue;
        TRY(done);
        next += done;
        size -= (size_t)done;
    }
    return 0;
}
