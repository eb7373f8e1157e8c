/* Buffers the channel in both directions, and cuts the incoming bytes into frames. */
#include "channel.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "common/scope.h"
#include "loop.h"
#include "requests.h"

#define IDLE_CAPACITY 4096

struct buffer {
    uint8_t *data;
    size_t start, end, capacity;
};

static enum tie tie;
static struct buffer incoming, outgoing;
static size_t open_frame; /* the offset of the unfinished frame from `outgoing.start` */

static void on_connection(struct watch *watch);
static void on_listener(struct watch *watch);
static struct watch connection = {.fd = -1, .ready = on_connection};
static struct watch listener = {.fd = -1, .ready = on_listener};

static void reserve(struct buffer *buffer, size_t needed)
{
    if (buffer->capacity - buffer->end >= needed)
        return;
    if (buffer->start) {
        memmove(buffer->data, buffer->data + buffer->start, buffer->end - buffer->start);
        buffer->end -= buffer->start;
        buffer->start = 0;
    }
    if (buffer->capacity - buffer->end < needed) {
        buffer->capacity = buffer->end + needed + IDLE_CAPACITY;
        buffer->data = reallocate(buffer->data, buffer->capacity);
    }
}

static void shrink_if_empty(struct buffer *buffer)
{
    if (buffer->start == buffer->end && buffer->capacity > 4 * IDLE_CAPACITY) {
        free(buffer->data);
        *buffer = (struct buffer){0};
    }
}

/* Free the large buffers. They are kept through a transfer, and given back soon after it. */
static void on_idle(struct timer *timer)
{
    (void)timer;
    shrink_if_empty(&incoming);
    shrink_if_empty(&outgoing);
}

static void consume(struct buffer *buffer, size_t size)
{
    static struct timer idle = {.expired = on_idle};
    buffer->start += size;
    if (buffer->start < buffer->end)
        return;
    buffer->start = buffer->end = 0;
    if (buffer->capacity > 4 * IDLE_CAPACITY)
        timer_set(&idle, now_ns() + 200 * MILLISECOND);
}

static void append(const void *data, size_t size)
{
    reserve(&outgoing, size);
    memcpy(outgoing.data + outgoing.end, data, size);
    outgoing.end += size;
}

void frame_begin(enum frame_type type, const uint8_t id[AETHER_ID_SIZE])
{
    struct frame_header header = {.type = type};
    memcpy(header.id, id, sizeof header.id);
    open_frame = outgoing.end - outgoing.start;
    append(&header, sizeof header);
}

void put_raw(const void *data, size_t size)
{
    append(data, size);
    size_t frame = outgoing.start + open_frame;
    uint32_t payload = (uint32_t)(outgoing.end - frame - sizeof(struct frame_header));
    memcpy(outgoing.data + frame, &payload, sizeof payload);
}

void put_u32(uint32_t value)
{
    put_raw(&value, sizeof value);
}

void put_u64(uint64_t value)
{
    put_raw(&value, sizeof value);
}

void channel_refuse(const uint8_t id[AETHER_ID_SIZE], enum failure failure, int error)
{
    frame_begin(FRAME_REFUSED, id);
    put_u32(failure);
    put_u32((uint32_t)error);
}

static void disconnect(void)
{
    if (tie != TIE_NONE && connection.fd >= 0)
        _exit(ECONNRESET);
    watch_close(&connection);
    consume(&incoming, incoming.end - incoming.start);
    consume(&outgoing, outgoing.end - outgoing.start);
}

bool channel_is_connected(void)
{
    return connection.fd >= 0;
}

bool channel_can_send(void)
{
    return connection.fd >= 0 && outgoing.end - outgoing.start < AETHER_MAX_PAYLOAD;
}

void channel_flush(void)
{
    size_t size = outgoing.end - outgoing.start;
    if (!size)
        return;
    ssize_t sent = send(connection.fd, outgoing.data + outgoing.start, size, MSG_NOSIGNAL);
    if (sent >= 0)
        consume(&outgoing, (size_t)sent);
    else if (errno != EAGAIN && errno != EINTR)
        consume(&outgoing, size); /* the daemon has gone; the next read finds that out */
    watch_set(&connection, outgoing.end ? EPOLLIN | EPOLLOUT : EPOLLIN);
}

static void on_connection(struct watch *watch)
{
    reserve(&incoming, 1);
    ssize_t size = read(watch->fd, incoming.data + incoming.end, incoming.capacity - incoming.end);
    if (size < 0 && (errno == EAGAIN || errno == EINTR))
        return;
    if (size <= 0) {
        disconnect();
        return;
    }
    incoming.end += (size_t)size;

    struct frame_header header;
    for (size_t have; (have = incoming.end - incoming.start) >= sizeof header;) {
        memcpy(&header, incoming.data + incoming.start, sizeof header);
        if (header.size > AETHER_MAX_PAYLOAD) {
            disconnect();
            return;
        }
        size_t whole = sizeof header + header.size;
        if (have < whole) {
            reserve(&incoming, whole - have);
            return;
        }
        const uint8_t *payload = incoming.data + incoming.start + sizeof header;
        request_handle(&header, &(struct fields){.next = payload, .left = header.size});
        consume(&incoming, whole);
    }
}

/* Replace the current connection with a new one, and greet the daemon on it. */
static int adopt(int fd)
{
    disconnect();
    connection.fd = fd;
    TRY(fcntl(fd, F_SETFL, O_NONBLOCK));
    request_greet();
    return watch_set(&connection, EPOLLIN);
}

static void on_listener(struct watch *watch)
{
    int fd = accept4(watch->fd, NULL, NULL, SOCK_CLOEXEC);
    if (fd >= 0 && adopt(fd) < 0)
        disconnect();
}

void channel_note_use(void)
{
    if (tie == TIE_UNTIL_USED)
        tie = TIE_NONE;
}

int channel_init(int connection_fd, int listener_fd, enum tie first_tie)
{
    tie = first_tie;
    listener.fd = listener_fd;
    PASS(watch_set(&listener, EPOLLIN));
    return connection_fd < 0 ? 0 : adopt(connection_fd);
}
