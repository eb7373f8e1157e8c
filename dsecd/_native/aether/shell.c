/* Sends a session's shell the text of shell_text.h, and parses its reports. */
#include "shell.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "common/scope.h"
#include "op.h"

/* A script can name descriptors up to this one in any shell. Higher ones may be the shell's own. */
#define LAST_SCRIPT_FD 9
#define LONGEST_REPORT 64

struct message {
    FILE *file;
    char *text;
    size_t size;
};

static FILE *begin(struct message *message)
{
    if (!(message->file = open_memstream(&message->text, &message->size)))
        _exit(ENOMEM);
    return message->file;
}

static void send_message(struct shell *shell, struct message *message)
{
    if (fclose(message->file))
        _exit(ENOMEM);
    input_add(&shell->commands, (struct bytes){(uint8_t *)message->text, message->size}, false);
    input_push(&shell->commands);
    free(message->text);
}

static void on_writable(struct watch *watch)
{
    input_push(OWNER(watch, struct input, pipe));
}

static void forget_renewed(struct shell *shell)
{
    for (size_t i = 0; i < COUNT(shell->renewed); i++) {
        fifo_unlink(&shell->renewed[i]);
        close_fd(&shell->placeholders[i]);
    }
}

static void take_report(struct shell *shell, const char *line)
{
    struct shell_state state = shell->state;
    int part;
    *state.options = '\0';
    if (sscanf(line, " %1d %3d %31[a-zA-Z]", &part, &state.status, state.options) < 2)
        return;
    /* Before any command has run, only bash has brace expansion on. */
    if (!shell->has_reported) {
        struct message message;
        state.is_bash = strchr(state.options, 'B');
        shell_text_prepare(begin(&message), &state);
        send_message(shell, &message);
    }
    shell->has_reported = true;
    if (!shell->parts) {
        shell->state = state;
        forget_renewed(shell);
    }
    shell->parts = part == 2 || shell->parts == 2 ? 2 : 1;
}

/*
 * Read the shell's reports. With some effort, commands can write to the socket too, so any line
 * without the nonce is ignored.
 */
static void on_report(struct watch *watch)
{
    struct shell *shell = OWNER(watch, struct shell, reports);
    char *next = shell->received;
    ssize_t size =
        read(watch->fd, next + shell->received_size, sizeof shell->received - shell->received_size);
    if (size <= 0) {
        if (size == 0 || errno != EAGAIN)
            watch_set(watch, 0);
        return;
    }
    char *end = next + shell->received_size + size;
    int parts = shell->parts;
    for (char *newline; (newline = memchr(next, '\n', (size_t)(end - next))); next = newline + 1) {
        const char *nonce = memmem(next, (size_t)(newline - next), shell->nonce, NONCE_LENGTH);
        *newline = '\0';
        if (nonce && *shell->nonce)
            take_report(shell, nonce + NONCE_LENGTH);
    }
    shell->received_size = end - next > LONGEST_REPORT ? LONGEST_REPORT : (size_t)(end - next);
    memmove(shell->received, end - shell->received_size, shell->received_size);
    if (shell->parts != parts)
        shell->reported(shell);
}

int shell_open(struct shell *shell, struct child *child)
{
    shell->commands.pipe = (struct watch){.fd = -1, .ready = on_writable};
    shell->reports = (struct watch){.fd = -1, .ready = on_report};
    shell->outputs[0] = shell->outputs[1] = shell->placeholders[0] = shell->placeholders[1] = -1;
    child->stdio[0] = child->stdio[1] = child->stdio[2] = -1;

    int ends[2];
    TRY(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends));
    shell->reports.fd = ends[0];
    child->stdio[0] = ends[1];
    TRY(fcntl(ends[0], F_SETFL, O_NONBLOCK));
    TRY(shell->commands.pipe.fd = fcntl(ends[0], F_DUPFD_CLOEXEC, 0));
    for (size_t i = 0; i < COUNT(shell->outputs); i++)
        PASS(child->stdio[i + 1] = open_pipe(&shell->outputs[i], 0));
    return watch_set(&shell->reports, EPOLLIN);
}

void shell_close(struct shell *shell)
{
    input_close(&shell->commands);
    input_push(&shell->commands);
    watch_close(&shell->reports);
    forget_renewed(shell);
    for (size_t i = 0; i < COUNT(shell->outputs); i++)
        if (shell->outputs[i] >= 0)
            output_drain(take_fd(&shell->outputs[i]));
}

void shell_run(struct shell *shell, const char *text, const char *input, bool merge_stderr)
{
    unsigned long long random = now_ns();
    ssize_t ignored = getrandom(&random, sizeof random, 0);
    (void)ignored;
    snprintf(shell->nonce, sizeof shell->nonce, "%016llx", random);
    shell->parts = 0;
    shell->has_asked_again = false;

    struct stat null;
    if (!input && stat("/dev/null", &null) == 0 && S_ISCHR(null.st_mode))
        input = "/dev/null";
    struct message message;
    shell_text_command(begin(&message), &shell->state, shell->nonce, text, input, merge_stderr);
    send_message(shell, &message);
}

void shell_ask_again(struct shell *shell)
{
    if (shell->has_asked_again)
        return;
    shell->has_asked_again = true;
    struct message message;
    shell_text_second_report(begin(&message), &shell->state, shell->nonce);
    send_message(shell, &message);
}

void shell_recover(struct shell *shell)
{
    struct message message;
    shell_text_recover(begin(&message), &shell->state);
    send_message(shell, &message);
}

/* Stat one of a process's descriptors. The result is all zeros if that is closed. */
static struct stat stat_descriptor(pid_t pid, int fd)
{
    char path[48];
    struct stat status;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", pid, fd);
    return stat(path, &status) == 0 ? status : (struct stat){0};
}

bool shell_is_between_commands(pid_t pid)
{
    return S_ISSOCK(stat_descriptor(pid, 0).st_mode) &&
           !S_ISSOCK(stat_descriptor(pid, LAST_SCRIPT_FD + 1).st_mode);
}

static bool is_same(const struct stat *one, const struct stat *other)
{
    return one->st_ino == other->st_ino && one->st_dev == other->st_dev;
}

/*
 * Replace one output pipe. Each of the shell's descriptors that leads to the old pipe gets the new
 * one, so that `exec 2>&1` and `exec >log` last. If none does, as after `exec > >(tee log)`, the
 * output still comes through the old pipe, which therefore stays.
 */
static void renew(struct shell *shell, size_t index, const struct stat *descriptors, FILE *to)
{
    struct stat old;
    struct fifo *fifo = &shell->renewed[index];
    bool made = false;
    fstat(shell->outputs[index], &old);
    for (int fd = 1; fd <= LAST_SCRIPT_FD; fd++) {
        if (!is_same(&descriptors[fd], &old))
            continue;
        if (!made) {
            int fresh = fifo_make(fifo) < 0 ? -1 : fifo_open(fifo, O_RDONLY);
            if (fresh < 0)
                return;
            shell->placeholders[index] = fifo_open(fifo, O_WRONLY);
            output_drain(shell->outputs[index]);
            shell->outputs[index] = fresh;
            made = true;
        }
        shell_text_redirect(to, fd, fifo->path);
    }
}

bool shell_renew_outputs(struct shell *shell, pid_t pid)
{
    struct stat descriptors[LAST_SCRIPT_FD + 1];
    for (int fd = 0; fd <= LAST_SCRIPT_FD; fd++)
        descriptors[fd] = stat_descriptor(pid, fd);
    /* While the shell reports, both its outputs are redirected to its socket. */
    if (shell->parts < 2 || is_same(&descriptors[1], descriptors) ||
        is_same(&descriptors[2], descriptors))
        return false;
    struct message message;
    begin(&message);
    for (size_t i = 0; i < COUNT(shell->outputs); i++)
        renew(shell, i, descriptors, message.file);
    send_message(shell, &message);
    return true;
}
