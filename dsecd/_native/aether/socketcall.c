/* The part of a 32-bit `socket` or `socketpair` that runs in the proxy process. */
#include "socketcall.h"

#include <sys/socket.h>
#include <sys/syscall.h>

#include "common/scope.h"
#include "syscall_proxy.h"

#define CALL_SOCKET 1

struct arguments {
    int32_t family, type, protocol;
    uint32_t pair_address;
};

/*
 * Switch to the caller's ids, and keep the capabilities. A socket remembers its maker's ids, for
 * ping and for SO_PEERCRED.
 */
static int take_callers_ids(const struct call *call)
{
    TRY(syscall(SYS_setresgid, -1, call_group(call), -1));
    TRY(syscall(SYS_setresuid, -1, call_user(call), -1));
    return 0;
}

static int make_one(const struct call *call)
{
    struct arguments given;
    PASS(call_read(call, call->arguments[1], &given, offsetof(struct arguments, pair_address)));
    scoped_fd fd = socket(given.family, given.type, given.protocol);
    TRY(fd);
    return call_give_descriptor(call, fd, given.type & SOCK_CLOEXEC);
}

static int make_pair(const struct call *call)
{
    struct arguments given;
    int ends[2];
    PASS(call_read(call, call->arguments[1], &given, sizeof given));
    TRY(socketpair(given.family, given.type, given.protocol, ends));
    scoped_fd first = ends[0];
    scoped_fd second = ends[1];
    PASS(ends[0] = call_give_descriptor(call, first, given.type & SOCK_CLOEXEC));
    PASS(ends[1] = call_give_descriptor(call, second, given.type & SOCK_CLOEXEC));
    return call_write(call, given.pair_address, ends, sizeof ends);
}

static int make(const struct call *call, int is_pair)
{
    PASS(take_callers_ids(call));
    return is_pair ? make_pair(call) : make_one(call);
}

void socketcall_request(const struct call *call)
{
    syscall_proxy_start(call, make, call->arguments[0] != CALL_SOCKET);
}
