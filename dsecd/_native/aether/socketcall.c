#include "socketcall.h"

#include <sys/socket.h>

#include "common/protocol.h"
#include "common/scope.h"
#include "refusals.h"

#define CALL_SOCKET 1
#define TYPE_MASK 0xF

struct arguments {
    int32_t family, type, protocol;
    uint32_t pair_address;
};

/* The filter would hand such a call back to aether, which would then wait for itself. */
static bool is_raw(const struct arguments *given)
{
    bool is_ip = given->family == AF_INET || given->family == AF_INET6;
    return given->family == AF_PACKET || (is_ip && (given->type & TYPE_MASK) == SOCK_RAW);
}

static int make_one(const struct call *call)
{
    struct arguments given;
    PASS(call_read(call, call->arguments[1], &given, offsetof(struct arguments, pair_address)));
    if (is_raw(&given)) {
        if (call_user(call) == 0)
            refusals_note(NOTED_RAW_SOCKET);
        return -EPERM;
    }
    scoped_fd fd = socket(given.family, given.type | SOCK_CLOEXEC, given.protocol);
    TRY(fd);
    return call_give_descriptor(call, fd, given.type & SOCK_CLOEXEC);
}

static int make_pair(const struct call *call)
{
    struct arguments given;
    int ends[2];
    PASS(call_read(call, call->arguments[1], &given, sizeof given));
    TRY(socketpair(given.family, given.type | SOCK_CLOEXEC, given.protocol, ends));
    scoped_fd first = ends[0];
    scoped_fd second = ends[1];
    PASS(ends[0] = call_give_descriptor(call, first, given.type & SOCK_CLOEXEC));
    PASS(ends[1] = call_give_descriptor(call, second, given.type & SOCK_CLOEXEC));
    return call_write(call, given.pair_address, ends, sizeof ends);
}

void socketcall_request(const struct call *call)
{
    call_return(call, call->arguments[0] == CALL_SOCKET ? make_one(call) : make_pair(call));
}
