/*
 * The connection to a session's shell. Its standard input is a socket, on which it gets commands and
 * reports their ends; each command has another input. Its outputs are pipes that serve one command
 * after another, until one leaves behind a process that may still write to them.
 */
#pragma once

#include "child.h"
#include "fifo.h"
#include "input.h"
#include "shell_text.h"

struct shell {
    struct shell_state state;
    bool has_reported, has_asked_again;
    struct input commands;
    struct watch reports;
    char nonce[NONCE_LENGTH + 1];
    char received[256];
    size_t received_size;
    int parts; /* of the last command's report: 0 until the first has come, and at last 2 */
    int outputs[2];
    struct fifo renewed[2];
    int placeholders[2]; /* writers, or those would seem to end before the shell has opened them */
    void (*reported)(struct shell *shell);
};

/* Fills in the child's three descriptors, which the caller closes, also after a failure. */
int shell_open(struct shell *shell, struct child *child);
void shell_close(struct shell *shell);

/* `input` is a path, or NULL for an empty one. */
void shell_run(struct shell *shell, const char *text, const char *input, bool merge_stderr);
/* For a command that is not over at once: asks for the second part of its report. */
void shell_ask_again(struct shell *shell);
void shell_recover(struct shell *shell);
/* Then its trap does nothing. */
bool shell_is_between_commands(pid_t pid);

/* Gives it new outputs, and drains the old ones. Returns false if it is not idle yet. */
bool shell_renew_outputs(struct shell *shell, pid_t pid);
