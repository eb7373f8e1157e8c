/* The shell code that drives a session's shell. docs/internals.md says how it works. */
#pragma once

#include <signal.h>
#include <stdbool.h>
#include <stdio.h>

/* This signal makes the shell abandon its command. */
#define ABANDON_SIGNAL SIGURG

/* The trap on that signal begins by testing this path. */
#define TRAP_TESTED_PATH "/proc/self/fd/10"

#define NONCE_LENGTH 16

/* What the shell last reported. */
struct shell_state {
    bool is_bash;
    int status;
    char options[32]; /* its $- */
};

/* Write the set-up of the traps. It is sent once it is known which shell this is. */
void shell_text_prepare(FILE *to, const struct shell_state *state);

/*
 * Write the line that runs `text`. `input` is the path of its standard input, which is closed if
 * that is NULL. Unless the shell abandons the line, it then reports "NONCE PART STATUS OPTIONS" on
 * its socket, as part 1.
 */
void shell_text_command(FILE *to, const struct shell_state *state, const char *nonce,
                        const char *text, const char *input, bool merge_stderr);

/* Write the line that reports part 2, which comes even if the command was abandoned. */
void shell_text_second_report(FILE *to, const struct shell_state *state, const char *nonce);

/* Write what has to follow a command that was abandoned. */
void shell_text_recover(FILE *to, const struct shell_state *state);

/* Write a line that redirects one of the shell's descriptors to `path` for good. */
void shell_text_redirect(FILE *to, int fd, const char *path);
