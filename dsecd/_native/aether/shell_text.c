/* Generates the shell code, for bash and for POSIX shells such as dash and BusyBox's. */
#include "shell_text.h"

#include <string.h>

/*
 * Return the prefix that runs a builtin whatever aliases and functions there are. In bash, it also
 * keeps `set -e` in force within an `eval` whose status is tested.
 */
static const char *builtin(const struct shell_state *state)
{
    return state->is_bash ? "\\builtin" : "\\command";
}

static void put_quoted(FILE *to, const char *text)
{
    for (const char *quote; (quote = strchr(text, '\'')); text = quote + 1) {
        fwrite(text, 1, (size_t)(quote - text), to);
        fputs("'\\''", to);
    }
    fputs(text, to);
}

/* Write code that sets `$?` to the last command's status, without triggering `set -e`. */
static void put_status(FILE *to, const struct shell_state *state)
{
    const char *run = builtin(state);
    if (state->status)
        fprintf(to, "__dsec() { %s unset -f __dsec; %s return %d; }; __dsec && %s :; ", run, run,
                state->status, run);
}

void shell_text_prepare(FILE *to, const struct shell_state *state)
{
    /*
     * The trap makes a deliberate mistake, after which the shell drops all that it is doing: bash
     * goes on with its next line of input, and sh after `command eval`. That must not happen
     * between commands. Only then is the socket the shell's input. During a command, the shell has
     * saved it as descriptor 10.
     */
    const char *run = builtin(state);
    fprintf(to, "%s trap '{ if %s [ -S " TRAP_TESTED_PATH " -o ! -S /proc/self/fd/0 ]; "
            "then %s; fi; } 2>&-' URG\n", run, run,
            state->is_bash ? "\\builtin shift 1 1" : "\\command set +e; \\shift x");
    /*
     * These make bash act as in a terminal. It sends itself SIGINT when that signal has ended a
     * command substitution.
     */
    if (state->is_bash)
        fputs("\\builtin shopt -s expand_aliases; \\builtin trap : INT\n", to);
}

/*
 * Write the code that reports a command's end. It turns tracing off between commands, so that our
 * lines stay out of their output.
 */
static void put_report(FILE *to, const struct shell_state *state, const char *nonce, int part)
{
    const char *run = builtin(state);
    fprintf(to, "{ %s echo \"%s%d $? $-\";%s set +xv;}>&0 2>&0\n", run, nonce, part, run);
    fputc('\n', to); /* after text that ends in mid-word, bash misreads the next word */
}

void shell_text_second_report(FILE *to, const struct shell_state *state, const char *nonce)
{
    put_report(to, state, nonce, 2);
}

/* bash reads this text a byte at a time, so each byte counts. */
void shell_text_command(FILE *to, const struct shell_state *state, const char *nonce,
                        const char *text, const char *input, bool merge_stderr)
{
    const char *run = builtin(state);
    bool traces = strchr(state->options, 'x'), echoes = strchr(state->options, 'v');
    if (!traces && !echoes)
        put_status(to, state);
    fprintf(to, "%s eval %s'", run, state->is_bash && *text == '-' ? "-- " : "");
    if (traces || echoes) {
        fprintf(to, "{ %s set -%s%s; ", run, traces ? "x" : "", echoes ? "v" : "");
        put_status(to, state);
        fputs("} 2>&-; ", to);
    }
    put_quoted(to, text);
    /* This makes messages count lines from the command's first, and not from the session's. */
    const char *count_anew = state->is_bash && input ? "${$:LINENO=1:0}" : "";
    fprintf(to, "' <%s%s%s", input ?: "&-", count_anew, merge_stderr ? " 2>&1" : "");
    /*
     * The status is tested, so that `set -e` and the ERR trap act on the command's own failures
     * alone.
     */
    fputs(state->is_bash ? "&&{ \\builtin :;} 2>&-;" : ";", to);
    put_report(to, state, nonce, 1);
}

void shell_text_recover(FILE *to, const struct shell_state *state)
{
    /*
     * bash believes that it is still in the trap until it has run one for SIGCHLD, which before
     * version 5 takes job control. `jobs` has it report the killed jobs now, where no command's
     * output gets the text.
     */
    if (state->is_bash)
        fprintf(
            to,
            "{ \\builtin eval \"\\builtin set -m; \\builtin trap : CHLD; (\\builtin :);"
            "\\builtin jobs; \\builtin set %cm; \\builtin trap - CHLD;$(\\builtin trap -p CHLD)\""
            " || \\builtin :; } >&0 2>&0\n",
            strchr(state->options, 'm') ? '-' : '+');
    else if (strchr(state->options, 'e'))
        fputs("\\command set -e\n", to);
}

void shell_text_redirect(FILE *to, int fd, const char *path)
{
    fprintf(to, "\\command exec %d>|%s\n", fd, path);
}
