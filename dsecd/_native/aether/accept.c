/* Listens on a loopback port or an abstract Unix socket. Each operation accepts one connection. */
#include "accept.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "common/scope.h"
#include "port.h"

#define ABSTRACT_NAME "\0dsec"

struct acceptor {
    struct op op;
    struct watch listener;
};

/*
 * Listeners stay open, so that a connection that is made while no daemon runs waits for the next
 * daemon.
 */
static struct {
    uint16_t port;
    int fd;
} listeners[4];
static size_t listener_count;

/* Return the listener for a port, and make it on first use. Port 0 is the abstract socket. */
static int listener_on(uint16_t port)
{
    for (size_t i = 0; i < listener_count; i++)
        if (listeners[i].port == port)
            return listeners[i].fd;
    if (listener_count == COUNT(listeners))
        return -EMFILE;
    struct sockaddr_in inet = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
    struct sockaddr_un local = {AF_UNIX, ABSTRACT_NAME};
    socklen_t local_size = offsetof(struct sockaddr_un, sun_path) + sizeof ABSTRACT_NAME - 1;
    scoped_fd fd = socket(port ? AF_INET : AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    TRY(fd);
    TRY(port ? bind(fd, (struct sockaddr *)&inet, sizeof inet)
             : bind(fd, (struct sockaddr *)&local, local_size));
    TRY(listen(fd, SOMAXCONN));
    listeners[listener_count].port = port;
    return listeners[listener_count++].fd = take_fd(&fd);
}

static void on_listener(struct watch *watch)
{
    struct op *op = &OWNER(watch, struct acceptor, listener)->op;
    int fd = accept4(watch->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC), error = errno;
    if (fd < 0 && (error == EAGAIN || error == ECONNABORTED || error == EINTR))
        return;
    watch_close(watch);
    if (fd < 0)
        op_fail(op, FAILURE_PLATFORM, error);
    else
        port_relay(op, fd);
}

static int await_connection(struct acceptor *acceptor, uint16_t port)
{
    int fd = listener_on(port);
    PASS(fd);
    TRY(acceptor->listener.fd = fcntl(fd, F_DUPFD_CLOEXEC, 0));
    return watch_set(&acceptor->listener, EPOLLIN);
}

static void kill_acceptor(struct op *op)
{
    watch_close(&OWNER(op, struct acceptor, op)->listener);
    port_kill(op);
}

bool accept_start(const uint8_t id[AETHER_ID_SIZE], struct fields *fields)
{
    static const struct op_kind kinds[] = {
        {.kill = kill_acceptor},
        {.kill = kill_acceptor, .ends_with_daemon = true},
    };

    uint32_t port = take_u32(fields), ends_with_daemon = take_u32(fields);
    if (fields->bad || port > UINT16_MAX || ends_with_daemon > 1)
        return false;
    struct acceptor *acceptor = op_new(id, &kinds[ends_with_daemon], sizeof *acceptor);
    acceptor->listener = (struct watch){.fd = -1, .ready = on_listener};
    int status = await_connection(acceptor, (uint16_t)port);
    if (status < 0) {
        watch_close(&acceptor->listener);
        op_fail(&acceptor->op, status == -EADDRINUSE ? FAILURE_FILE : FAILURE_PLATFORM, -status);
    }
    return true;
}
