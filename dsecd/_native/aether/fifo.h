/*
 * Named pipes for sessions, since a running shell can be given a new pipe only by name. They lie in
 * a directory that only root can list, and are unlinked once the shell has opened them.
 */
#pragma once

struct fifo {
    char path[48]; /* empty if there is no FIFO */
};

int fifo_make(struct fifo *fifo);

/* Open the FIFO. Return a non-blocking descriptor, or a negative errno. */
int fifo_open(const struct fifo *fifo, int flags);

void fifo_unlink(struct fifo *fifo);
