/* Opens pseudoterminals in the sandbox's own devpts. See pty(7). */
#include "terminal.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <termios.h>

#include "common/scope.h"

static int terminals; /* opened early, since the sandbox may replace /dev/ptmx */

int terminal_init(void)
{
    TRY(terminals = open("/dev/pts", O_PATH | O_DIRECTORY | O_CLOEXEC));
    return 0;
}

void terminal_resize(const struct op *op, uint32_t size)
{
    struct winsize window = {.ws_row = (uint16_t)(size >> 16), .ws_col = (uint16_t)size};
    ioctl(op->streams[0].output.pipe.fd, TIOCSWINSZ, &window);
}

int terminal_open(struct op *op, uint32_t size, struct output_limits limits)
{
    int near = openat(terminals, "ptmx", O_RDWR | O_NOCTTY | O_NONBLOCK | O_CLOEXEC);
    TRY(near);
    op->input.medium = INPUT_TERMINAL;
    PASS(op_open_both(op, near, limits));
    TRY(ioctl(near, TIOCSPTLCK, &(int){0}));
    scoped_fd far = ioctl(near, TIOCGPTPEER, O_RDWR | O_NOCTTY | O_CLOEXEC);
    TRY(far);
    struct termios settings;
    TRY(tcgetattr(far, &settings));
    settings.c_iflag |= IUTF8; /* so that a backspace erases a whole character */
    TRY(tcsetattr(far, TCSANOW, &settings));
    terminal_resize(op, size);
    return take_fd(&far);
}

pid_t terminal_foreground(const struct op *op)
{
    pid_t group = tcgetpgrp(op->streams[0].output.pipe.fd);
    return group > 1 ? group : 0;
}

void terminal_hang_up(struct op *op)
{
    input_close(&op->input);
    op_push_input(op);
    watch_close(&op->streams[0].output.pipe);
    op_end_output(op);
}
