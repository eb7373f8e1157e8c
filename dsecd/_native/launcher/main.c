/*
 * The launcher builds sandboxes. It reads plans from the packet socket on its standard input, and
 * runs their actions in order. It stops a plan at the first action that fails, and reports that
 * action's index and errno. After a `clone` action the child runs the rest, and the launcher goes
 * on to the next plan.
 */
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "common/kernel.h"
#include "common/keyed.h"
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

/* This process has yet to run the plan's actions from `next_action` up to `end_of_actions`. */
static size_t next_action, end_of_actions;
static bool is_helper;
static pid_t helper;

/*
 * in-parallel COUNT: Have a helper process run the next COUNT actions, and go on after them. The
 * helper shares only the descriptors, so those are all that it can hand back.
 */
static int do_in_parallel(const union argument *a)
{
    if (a[0].number > end_of_actions - next_action)
        return -EINVAL;
    struct clone_arguments arguments = {.flags = CLONE_FILES, .exit_signal = SIGCHLD};
    TRY(helper = (pid_t)keyed_call(SYS_clone3, &arguments, sizeof arguments));
    is_helper = helper == 0;
    if (is_helper)
        end_of_actions = next_action + a[0].number;
    else
        next_action += a[0].number;
    return 0;
}

/* wait-parallel: Wait until the helper has run its actions. */
static int do_wait_parallel(const union argument *a)
{
    (void)a;
    int status;
    TRY(waitpid(helper, &status, 0));
    return status == 0 ? 0 : -ECANCELED;
}

const struct action_type own_actions[] = {
    {"in-parallel", "n", do_in_parallel},
    {"wait-parallel", "", do_wait_parallel},
    {0},
};

static void run(const struct plan *plan)
{
    int status = 0;
    next_action = 0;
    end_of_actions = plan->count;
    while (status == 0 && next_action < end_of_actions) {
        const struct action *action = &plan->actions[next_action++];
        status = action->type->run(action->arguments);
    }
    if (status < 0)
        report(FRAME_ACTION_FAILED, (uint32_t)next_action - 1, (uint32_t)-status);
    if (is_helper)
        _exit(status != 0);
    if (status >= 0)
        report(FRAME_LAUNCHED, (uint32_t)status, 0);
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
