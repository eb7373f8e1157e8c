/*
 * The worker threads that run file calls, so that a slow disk delays no timeout. Unlike children,
 * threads of PID 1 cannot be killed or stopped from inside, and are outside the sandbox's limits.
 */
#pragma once

#include <stdatomic.h>

#include "common/protocol.h"
#include "fields.h"

/* A file call as its thread sees it. */
struct job {
    const char *path;
    uint64_t argument; /* a mode, a size limit, or whether to remove a whole tree */
    uint64_t max_entries;
    bool follow;
    int input, output; /* blocking pipes from and to the daemon */
    int error_path;       /* the second output: where in a tree an error arose */
    atomic_bool cancelled;
    bool special_file; /* the cause of the error is the kind of file at the path */
};

/* Do one kind of file call. Return 0 or a negative errno. */
typedef int job_function(struct job *job);

int worker_init(void);

/* Start a thread for other work than a file call. Return 0 or a negative errno. */
int worker_start_detached(void *(*run)(void *), void *argument);

/* Handle a FILE frame. Return false if it is malformed. */
bool worker_start(const uint8_t id[AETHER_ID_SIZE], struct fields *fields);

/* Make the working directory, owned by the default user, if it is missing. */
int worker_make_workdir(const char *path);
