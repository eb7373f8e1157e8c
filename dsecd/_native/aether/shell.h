/*
 * The connection to a session's shell.
 *
 * The shell's standard input is a socket, on which it gets commands and reports their ends. Each
 * command has another input. The shell's outputs are pipes that serve one command after another,
 * until a command leaves behind a process that may still write to them.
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
    int parts; /* how much of the last command's report has come: 0, 1 or both parts */
    int outputs[2];
    struct fifo renewed[2];
    int placeholders[2]; /* writers that keep those open until the shell has opened them */
    void (*reported)(struct shell *shell);
};

/*
 * Make the shell's socket and pipes, and fill in the child's three descriptors. The caller closes
 * those, also after a failure.
 */
int shell_open(struct shell *shell, struct child *child);
void shell_close(struct shell *shell);

/* Send the shell a command. `input` is the path of its standard input, or NULL for an empty one. */
void shell_run(struct shell *shell, const char *text, const char *input, bool merge_stderr);
/* Ask, once, for the second part of the report. This is for a command that is not over at once. */
void shell_ask_again(struct shell *shell);

/* Restore the shell's state after it has abandoned a command. */
void shell_recover(struct shell *shell);
/* Return whether the shell is between commands, where its trap does nothing. */
bool shell_is_between_commands(pid_t pid);

/* Give the shell new output pipes, and drain the old ones. Return false if it is not idle yet. */
bool shell_renew_outputs(struct shell *shell, pid_t pid);
