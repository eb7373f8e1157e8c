/* Connects to a loopback port without blocking, over IPv4 and then IPv6. */
#include "port.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "common/scope.h"
#include "retained.h"

struct connection {
    struct op op;
    struct watch attempt;
    uint16_t port; /* in network byte order */
    int family;
};

union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

static void try_next(struct connection *connection, int error);

/* Return 0 if the attempt has connected, or a negative errno. */
static int outcome(const struct connection *connection)
{
    int fd = connection->attempt.fd, error;
    union address own;
    TRY(getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error}));
    TRY(getsockname(fd, &own.any, &(socklen_t){sizeof own}));
    /* With nobody listening, a socket that happens to get the same port connects to itself. */
    return !error && own.v4.sin_port == connection->port ? -ECONNREFUSED : -error;
}

void port_relay(struct op *op, int fd)
{
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    op->input.medium = INPUT_SOCKET;
    op->streams[0].output.undrained = true;
    struct output_limits limits = {.tail = AETHER_MAX_CHUNK, .lossless = true};
    int status = op_open_both(op, fd, limits);
    if (status < 0)
        op_fail(op, FAILURE_PLATFORM, -status);
    else
        op_accept(op);
}

void port_kill(struct op *op)
{
    watch_close(&op->streams[0].output.pipe);
    op->result.ending = ENDED_BY_KILL;
    op_finish(op);
}

static void on_attempt(struct watch *watch)
{
    struct connection *connection = OWNER(watch, struct connection, attempt);
    int status = outcome(connection);
    if (status < 0) {
        try_next(connection, -status);
        return;
    }
    watch_set(watch, 0);
    port_relay(&connection->op, take_fd(&watch->fd));
}

static int attempt(struct connection *connection)
{
    union address to = {.v6 = {AF_INET6, connection->port, .sin6_addr = IN6ADDR_LOOPBACK_INIT}};
    if (connection->family == AF_INET)
        to.v4 = (struct sockaddr_in){AF_INET, connection->port, {htonl(INADDR_LOOPBACK)}, {0}};
    int type = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;
    TRY(connection->attempt.fd = socket(connection->family, type, 0));
    if (connect(connection->attempt.fd, &to.any, sizeof to) < 0 && errno != EINPROGRESS)
        return -errno;
    return watch_set(&connection->attempt, EPOLLOUT);
}

/* Try 127.0.0.1 and, if that is refused, ::1. `error` is that of the last attempt. */
static void try_next(struct connection *connection, int error)
{
    watch_close(&connection->attempt);
    if (error != ECONNREFUSED || connection->family == AF_INET6) {
        bool no_ipv6 = connection->family == AF_INET6 && error != ETIMEDOUT;
        op_fail(&connection->op, FAILURE_FILE, no_ipv6 ? ECONNREFUSED : error);
        return;
    }
    connection->family = connection->family ? AF_INET6 : AF_INET;
    int status = attempt(connection);
    if (status < 0)
        try_next(connection, -status);
}

static void kill_connection(struct op *op)
{
    watch_close(&OWNER(op, struct connection, op)->attempt);
    port_kill(op);
}

bool port_connect(const uint8_t id[AETHER_ID_SIZE], struct fields *fields)
{
    static const struct op_kind kind = {.kill = kill_connection};

    uint32_t port = take_u32(fields);
    if (fields->bad || port > UINT16_MAX)
        return false;
    struct connection *connection = op_new(id, &kind, sizeof *connection);
    connection->attempt = (struct watch){.fd = -1, .ready = on_attempt};
    connection->port = htons((uint16_t)port);
    if (retained_add(&connection->op, NULL, 0))
        try_next(connection, ECONNREFUSED);
    return true;
}
