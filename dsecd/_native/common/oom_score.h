/*
 * Makes the kernel kill a sandbox's work first when memory runs out: before aether or an executor,
 * and before the host's own programs.
 *
 * A new process cannot set its own `oom_score_adj` before it executes a program, because until then
 * it is a copy of its PID 1, whose entries in /proc belong to the host's root. So the launcher
 * opens that file for PID 1, which raises its own score for the moment of a fork, and the child
 * inherits it.
 */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "scope.h"

/* memory/tenants.py has the same number. */
#define OOM_SCORE_OF_WORK 500

struct oom_score {
    int file; /* this process's oom_score_adj, or -1 if it has none, as in a guest */
    int usual;
};

/* Read the process's usual score, to restore after each fork. */
static inline int oom_score_init(struct oom_score *score)
{
    char text[16] = {0};
    if (score->file >= 0)
        TRY(pread(score->file, text, sizeof text - 1, 0));
    score->usual = atoi(text);
    return 0;
}

/*
 * Set the score, and leave errno as it is. The kernel always lets a process raise its score, and
 * lower it again to what it began with.
 */
static inline void oom_score_write(const struct oom_score *score, int value)
{
    char text[16];
    int saved = errno;
    if (score->file >= 0 && score->usual < OOM_SCORE_OF_WORK)
        write_all(score->file, text, (size_t)snprintf(text, sizeof text, "%d", value));
    errno = saved;
}

/* Raise the score just before a fork, so that the child inherits it. */
static inline void oom_score_raise(const struct oom_score *score)
{
    oom_score_write(score, OOM_SCORE_OF_WORK);
}

/* Lower the score again after the fork, in the parent alone. This leaves errno as it is. */
static inline void oom_score_restore(const struct oom_score *score)
{
    oom_score_write(score, score->usual);
}
