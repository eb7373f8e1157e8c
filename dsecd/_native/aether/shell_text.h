/* The text that drives a session's shell. docs/architecture.md says how it works. */
#pragma once

#include <signal.h>
#include <stdbool.h>
#include <stdio.h>

/* It makes the shell give up its command. */
#define ABANDON_SIGNAL SIGURG

/* The first path that the trap on that signal tests. */
#define TRAP_TESTED_PATH "/proc/self/fd/10"

#define NONCE_LENGTH 16

/* What the shell last reported. */
struct shell_state {
    bool is_bash;
    int status;
    char options[32]; /* its $- */
};

/* Once it is known which shell it is. */
void shell_text_prepare(FILE *to, const struct shell_state *state);

/*
 * Runs `text`, with `input` as the path of its standard input, or closed if that is NULL. The shell
 * then reports "NONCE PART STATUS OPTIONS" on its own input, as part 1, unless it has given
 * the line up.
 */
void shell_text_command(FILE *to, const struct shell_state *state, const char *nonce,
                        const char *text, const char *input, bool merge_stderr);

/* Part 2, which comes in any case. */
void shell_text_second_report(FILE *to, const struct shell_state *state, const char *nonce);

/* Follows a command that was given up. */
void shell_text_recover(FILE *to, const struct shell_state *state);

void shell_text_redirect(FILE *to, int fd, const char *path);
