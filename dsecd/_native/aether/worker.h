/*
 * File calls run in threads, so that a slow disk delays no timeout. Threads of PID 1, unlike
 * children, cannot be killed or stopped from inside, and are outside the sandbox's limits.
 */
#pragma once

#include <stdatomic.h>

#include "common/protocol.h"
#include "fields.h"

/* A file call as its thread sees it. */
struct job {
    const char *path;
    uint64_t argument; /* by action: a mode, a size limit, or whether to remove a whole tree */
    uint64_t max_entries;
    bool follow;
    int input, output; /* blocking pipes from and to the daemon */
    int error_path;       /* the second output: where in a tree an error arose */
    atomic_bool cancelled;
    bool special_file; /* the cause of the error is the kind of file at the path */
};

/* Returns 0 or a negative errno. */
typedef int job_function(struct job *job);

int worker_init(void);

/* Starts a thread for other work than a file call. Returns 0 or a negative errno. */
int worker_start_detached(void *(*run)(void *), void *argument);

/* Handles a FILE frame. Returns false if it is malformed. */
bool worker_start(const uint8_t id[AETHER_ID_SIZE], struct fields *fields);

/* Makes the folder, for the default user, if it is missing. */
int worker_make_workdir(const char *path);
