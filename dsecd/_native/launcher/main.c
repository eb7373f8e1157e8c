/*
 * The launcher builds sandboxes. It reads plans from the packet socket on its standard input, and
 * runs their actions in order. It stops a plan at the first action that fails, and reports that
 * action's index and errno. After a `clone` action the child runs the rest, and the launcher goes
 * on to the next plan.
 */
#include <signal.h>
#include <stdbool.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "common/kernel.h"
#include "common/protocol.h"
#include "common/scope.h"
#include "plan.h"

static void report(enum frame_type type, uint32_t first, uint32_t second)
{
    struct {
        struct frame_header header;
        uint32_t values[2];
    } frame = {{.size = sizeof frame.values, .type = type}, {first, second}};
    send(REPORT_FD, &frame, sizeof frame, MSG_NOSIGNAL);
}

static void run(const struct plan *plan)
{
    for (size_t i = 0; i < plan->count; i++) {
        int status = plan->actions[i].type->run(plan->actions[i].arguments);
        if (status < 0) {
            report(FRAME_ACTION_FAILED, (uint32_t)i, (uint32_t)-status);
            return;
        }
        if (status > 0) {
            report(FRAME_LAUNCHED, (uint32_t)status, 0);
            return;
        }
    }
    report(FRAME_LAUNCHED, 0, 0);
}

/*
 * Receive a plan, and move its descriptors to their fixed numbers. Return the plan's size, a
 * negative errno, or 0 when the daemon has gone.
 */
static ssize_t receive(void *buffer, size_t capacity)
{
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof(int) * PLAN_MAX_DESCRIPTORS)];
    } control;
    struct msghdr message = {
        .msg_iov = &(struct iovec){buffer, capacity},
        .msg_iovlen = 1,
        .msg_control = &control,
        .msg_controllen = sizeof control,
    };
    ssize_t size = recvmsg(STDIN_FILENO, &message, MSG_CMSG_CLOEXEC);
    if (size <= 0)
        return 0;
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    size_t count = header ? (header->cmsg_len - CMSG_LEN(0)) / sizeof(int) : 0;
    for (size_t i = 0; i < count; i++) {
        int fd;
        memcpy(&fd, CMSG_DATA(header) + i * sizeof fd, sizeof fd);
        PASS(move_fd(REPORT_FD + (int)i, fd));
    }
    return message.msg_flags & (MSG_TRUNC | MSG_CTRUNC) ? -EMSGSIZE : size;
}

int main(void)
{
    static char buffer[PLAN_MAX_SIZE];
    static struct plan plan;

    umask(0);
    close_from_to(STDERR_FILENO + 1, ~0U);
    pid_t launcher = getpid();
    for (ssize_t size; (size = receive(buffer, sizeof buffer)) != 0;) {
        plan.count = 0;
        int status = size < 0 ? (int)size : plan_parse(&plan, buffer, (size_t)size);
        if (status < 0)
            report(FRAME_ACTION_FAILED, (uint32_t)plan.count, (uint32_t)-status);
        else
            run(&plan);
        if (getpid() != launcher)
            _exit(1);
        close_from_to(FIRST_PLAN_FD, ~0U);
    }
    _exit(0); /* a sanitiser's last check would fail under the filter */
}
