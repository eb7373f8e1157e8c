/*
 * The launcher builds sandboxes. It reads plans from the packet socket on its standard input, and
 * runs their actions in order. It stops a plan at the first action that fails, and reports that
 * action's index and errno. After a `clone` action the child runs the rest, and the launcher goes
 * on to the next plan.
 */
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

static char buffer[PLAN_MAX_SIZE];
static struct plan plan;
static size_t next_action;
static pid_t launcher;

static int read_exactly(void *into, size_t size)
{
    ssize_t count = recv(REPORT_FD, into, size, MSG_WAITALL);
    TRY(count);
    return (size_t)count == size ? 0 : -ECONNRESET;
}

/*
 * resume: Report that the plan is done so far, and wait for another, which takes its place. That
 * one comes on the report's socket, after its size as a uint32_t.
 */
static int do_resume(const union argument *a)
{
    (void)a;
    /* While this process held the launcher's socket, the daemon would not see the launcher die. */
    if (getpid() != launcher)
        TRY(dup2(REPORT_FD, STDIN_FILENO));
    report(FRAME_READY, 0, 0);
    uint32_t size;
    PASS(read_exactly(&size, sizeof size));
    if (size > sizeof buffer)
        return -EMSGSIZE;
    PASS(read_exactly(buffer, size));
    int status = plan_parse(&plan, buffer, size);
    next_action = status < 0 ? plan.count + 1 : 0;
    return status;
}

const struct action_type own_actions[] = {
    {"resume", "", do_resume},
    {0},
};

static void run(void)
{
    int status = 0;
    for (next_action = 0; status == 0 && next_action < plan.count;) {
        const struct action *action = &plan.actions[next_action++];
        status = action->type->run(action->arguments);
    }
    if (status < 0)
        report(FRAME_ACTION_FAILED, (uint32_t)next_action - 1, (uint32_t)-status);
    else
        report(FRAME_LAUNCHED, (uint32_t)status, 0);
}

/*
 * Receive a plan, and move its descriptors to their fixed numbers. Return the plan's size, a
 * negative errno, or 0 when the daemon has gone.
 */
static ssize_t receive(void)
{
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof(int) * PLAN_MAX_DESCRIPTORS)];
    } control;
    struct msghdr message = {
        .msg_iov = &(struct iovec){buffer, sizeof buffer},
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
    umask(0);
    close_from_to(STDERR_FILENO + 1, ~0U);
    launcher = getpid();
    for (ssize_t size; (size = receive()) != 0;) {
        plan.count = 0;
        int status = size < 0 ? (int)size : plan_parse(&plan, buffer, (size_t)size);
        if (status < 0)
            report(FRAME_ACTION_FAILED, (uint32_t)plan.count, (uint32_t)-status);
        else
            run();
        if (getpid() != launcher)
            _exit(1);
        close_from_to(FIRST_PLAN_FD, ~0U);
    }
    _exit(0); /* a sanitiser's last check would fail under the filter */
}
