/* Buffers a stream's head, and its tail in a ring that follows the head in memory. */
#include "output.h"

#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/param.h>

#include "channel.h"
#include "common/scope.h"

/*
 * A drain is a pipe that only background processes still hold. Past this many, the oldest is
 * closed.
 */
#define MAX_DRAINS 4096

/* These are the most that a pipe and a terminal can hold. */
#define MAX_IN_PIPE (1U << 20)
#define MAX_IN_TERMINAL (128U << 10)

/* Reading straight into a smaller tail would take a system call for every few bytes. */
#define SMALL_TAIL 4096

struct drain {
    struct watch pipe;
    struct drain *next;
};

static struct drain *drains; /* newest first */

static void drain_close(struct drain *drain)
{
    UNLINK(drains, drain);
    watch_close(&drain->pipe);
    free(drain);
}

static uint8_t sink[64 << 10];

static ssize_t discard(int fd, uint64_t max_size)
{
    return read(fd, sink, MIN(sizeof sink, max_size));
}

static bool at_end(ssize_t size)
{
    return size == 0 || (size < 0 && errno != EAGAIN && errno != EINTR);
}

static void on_drain(struct watch *watch)
{
    if (at_end(discard(watch->fd, UINT64_MAX)))
        drain_close(OWNER(watch, struct drain, pipe));
}

void output_drain(int fd)
{
    struct drain *drain = reallocate(NULL, sizeof *drain);
    *drain = (struct drain){.pipe = {.fd = fd, .ready = on_drain}, .next = drains};
    drains = drain;
    watch_set(&drain->pipe, EPOLLIN);
    for (size_t count = 0; drain && count < MAX_DRAINS; count++)
        drain = drain->next;
    if (drain)
        drain_close(drain);
}

void output_skip(int fd)
{
    for (int round = 0; round < 16 && discard(fd, UINT64_MAX) > 0; round++)
        continue;
}

static void on_reader_timeout(struct timer *timer)
{
    watch_set(&OWNER(timer, struct output, reader_timer)->pipe, EPOLLIN);
}

int output_open(struct output *output, int fd, struct output_limits limits)
{
    output->pipe.fd = fd;
    output->limits = limits;
    output->end = UINT64_MAX;
    output->reader_timer.expired = on_reader_timeout;
    return watch_set(&output->pipe, EPOLLIN);
}

/* Return where in the buffer the byte at a stream offset is stored. */
static uint64_t position(const struct output *output, uint64_t offset)
{
    if (offset < output->limits.head)
        return offset;
    return output->limits.head + (offset - output->limits.head) % output->limits.tail;
}

static size_t fill(struct output *output, uint64_t max_size)
{
    ssize_t size;
    if (!output->limits.tail && output->total >= output->limits.head) {
        size = discard(output->pipe.fd, max_size);
    } else if (output->limits.tail < SMALL_TAIL &&
               output->total >= output->limits.head + output->limits.tail) {
        size = discard(output->pipe.fd, max_size);
        for (ssize_t at = MAX(0, size - (ssize_t)output->limits.tail); at < size; at++)
            output->data[position(output, output->total + (uint64_t)at)] = sink[at];
    } else {
        uint64_t at = position(output, output->total);
        uint64_t limit = output->limits.head + output->limits.tail;
        if (at == output->capacity) {
            output->capacity = MIN(MAX(output->capacity * 4, 1024), limit);
            output->data = reallocate(output->data, output->capacity);
        }
        size = read(output->pipe.fd, output->data + at, MIN(max_size, output->capacity - at));
    }
    if (at_end(size)) {
        output->error = size < 0 && errno != EIO ? errno : 0; /* a terminal ends with EIO */
        watch_close(&output->pipe);
    }
    if (size <= 0)
        return 0;
    output->total += (uint64_t)size;
    return (size_t)size;
}

/* Return how many bytes may be read now without overwriting what a reader still needs. */
static uint64_t space_left(const struct output *output)
{
    const struct output_limits *limits = &output->limits;
    bool running = output->end == UINT64_MAX;
    uint64_t left = output->end - output->total, deadline = output->reader_timer.deadline;
    if (!limits->lossless && !(running && deadline && now_ns() < deadline))
        return left;
    /* Space is held back for what is in the pipe when the operation ends. */
    uint64_t spare = running ? MIN(limits->tail / 2, MAX_IN_PIPE) : 0;
    uint64_t stop = MAX(output->taken, limits->head) + limits->tail - spare;
    return MIN(left, stop - MIN(stop, output->total));
}

static void release_pipe(struct output *output)
{
    watch_set(&output->pipe, 0);
    if (output->pipe.fd >= 0 && !output->undrained)
        output_drain(take_fd(&output->pipe.fd));
    close_fd(&output->pipe.fd);
}

static short poll_now(const struct output *output)
{
    struct pollfd pipe = {.fd = output->pipe.fd, .events = POLLIN};
    poll(&pipe, 1, 0);
    return pipe.revents;
}

size_t output_fill(struct output *output)
{
    uint64_t max_size = output->pipe.fd >= 0 ? space_left(output) : 0;
    size_t gained = max_size ? fill(output, max_size) : 0;
    if (output->end != UINT64_MAX && !(poll_now(output) & POLLIN))
        output->end = output->total; /* also if another reader took the rest */
    if (output->total == output->end) {
        release_pipe(output);
    } else if (!space_left(output)) {
        watch_set(&output->pipe, 0);
        if (!output->limits.lossless)
            timer_set(&output->reader_timer, output->reader_timer.deadline);
    }
    return gained;
}

void output_catch_up(struct output *output)
{
    int waiting = 0;
    ioctl(output->pipe.fd, FIONREAD, &waiting);
    uint64_t goal = output->total + (uint64_t)waiting;
    while (output_fill(output) && output->total < goal)
        continue;
}

void output_advance(struct output *output, uint64_t offset, uint64_t patience_ns)
{
    output->taken = MAX(output->taken, MIN(offset, output->total));
    output->reader_timer.deadline = now_ns() + patience_ns;
    timer_cancel(&output->reader_timer);
    watch_set(&output->pipe, EPOLLIN);
}

bool output_has_writer(const struct output *output)
{
    return output->pipe.fd >= 0 && !(poll_now(output) & POLLHUP);
}

bool output_is_backed_up(const struct output *output)
{
    /* A pipe is full when all its pages are in use, though some may be only half filled. */
    int unread, fd = output->pipe.fd;
    return output->limits.lossless && fd >= 0 && !space_left(output) &&
           ioctl(fd, FIONREAD, &unread) == 0 && unread > fcntl(fd, F_GETPIPE_SZ) / 2;
}

void output_finish(struct output *output)
{
    /* Count the bytes first, since a background process may write faster than we read. */
    int waiting = 0;
    if (output->pipe.fd < 0 || output->end != UINT64_MAX)
        return;
    if (isatty(output->pipe.fd))
        waiting = MAX_IN_TERMINAL; /* FIONREAD covers only its last buffer */
    else
        ioctl(output->pipe.fd, FIONREAD, &waiting);
    output->end = output->total + MIN((uint64_t)waiting, MAX_IN_PIPE);
    while (output_fill(output))
        continue;
}

static bool has_gap(const struct output *output)
{
    return output->total > output->limits.head + output->limits.tail;
}

uint64_t output_first_retained(const struct output *output, uint64_t offset)
{
    offset = MIN(offset, output->total);
    if (has_gap(output) && offset >= output->limits.head)
        return MAX(offset, output->total - output->limits.tail);
    return offset;
}

uint64_t output_put(const struct output *output, uint64_t offset, uint64_t max_size)
{
    uint64_t first = offset = output_first_retained(output, offset);
    bool is_before_gap = has_gap(output) && offset < output->limits.head;
    uint64_t end = MIN(is_before_gap ? output->limits.head : output->total, offset + max_size);
    put_u64(offset);
    put_u32((uint32_t)(end - offset));
    while (offset < end) {
        uint64_t at = position(output, offset), size = MIN(end - offset, output->capacity - at);
        put_raw(output->data + at, size);
        offset += size;
    }
    return end - first;
}

void output_free(struct output *output)
{
    timer_cancel(&output->reader_timer);
    release_pipe(output);
    free(output->data);
}
