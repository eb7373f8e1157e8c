/* Writes an operation's input without blocking, and passes on its end. */
#include "input.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "common/scope.h"

static void append(struct input *input, const void *data, size_t size)
{
    if (input->size + size > input->capacity)
        input->pending = reallocate(input->pending, input->capacity = input->size + size);
    memcpy(input->pending + input->size, data, size);
    input->size += size;
}

static ssize_t put(struct input *input, const uint8_t *data, size_t size)
{
    ssize_t done = write(input->pipe.fd, data, size);
    if (done > 0)
        input->delivered += (uint64_t)done;
    if (done < 0 && errno == ECONNRESET)
        input->error = errno; /* a socket reports this once, and its reader must know too */
    return done;
}

/*
 * Return whether the other end has been closed. A terminal that nobody has open stays full for
 * ever, and epoll never stops reporting it.
 */
static bool has_hung_up(const struct input *input)
{
    int saved = errno;
    bool hung_up = poll(&(struct pollfd){.fd = input->pipe.fd}, 1, 0) > 0;
    errno = saved;
    return hung_up;
}

void input_add(struct input *input, struct bytes data, bool last)
{
    input->added += data.size;
    if (data.size && !input->last) {
        input->mid_line = !memchr("\n\r", data.data[data.size - 1], 2);
        ssize_t done = input->size ? 0 : put(input, data.data, data.size);
        size_t skipped = done > 0 ? (size_t)done : 0;
        if (skipped < data.size)
            append(input, data.data + skipped, data.size - skipped);
    }
    if (last && input->medium == INPUT_TERMINAL) {
        /* A terminal has no end of file. Ctrl-D stands for it, and within a line it takes two. */
        append(input, "\4\4", input->mid_line ? 2 : 1);
        input->added += input->mid_line ? 2 : 1;
        input->mid_line = false;
    } else {
        input->last |= last;
    }
}

bool input_push(struct input *input)
{
    if (input->expected)
        return false;
    while (input->pipe.fd >= 0 && input->written < input->size) {
        ssize_t size = put(input, input->pending + input->written, input->size - input->written);
        if (size >= 0)
            input->written += (size_t)size;
        else if (errno == EAGAIN && !has_hung_up(input) && watch_set(&input->pipe, EPOLLOUT) == 0)
            return false;
        else if (errno != EINTR)
            input_close(input);
    }
    input->size = input->written = 0;
    watch_set(&input->pipe, 0);
    if (input->last)
        input_close(input);
    if (input->pipe.fd < 0) { /* the buffer is reused until then, since fresh memory is slow */
        free(input->pending);
        input->pending = NULL;
        input->capacity = 0;
    }
    return true;
}

bool input_is_used_up(const struct input *input)
{
    int unread;
    return input->pipe.fd >= 0 && !input->last && !input->size &&
           ioctl(input->pipe.fd, FIONREAD, &unread) == 0 && unread == 0;
}

void input_close(struct input *input)
{
    if (input->medium == INPUT_SOCKET)
        shutdown(input->pipe.fd, SHUT_WR);
    input->expected = false;
    watch_close(&input->pipe);
}
