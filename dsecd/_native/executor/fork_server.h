/* Starts the fork server, and hands it calls. forks.h has its loop and its protocol. */
#pragma once

#include "aether/identity.h"
#include "common/oom_score.h"
#include "forks.h"

#define MAX_JOINS 3

struct fork_server_setup {
    int library, cgroup, joins[MAX_JOINS];
    size_t join_count;
    struct oom_score oom_score;
    struct identity identity;
    uint64_t stack_size; /* 0 leaves the limit as it is */
    char **argv, **environment;
    int descriptors[SERVER_CHANNEL + 1];
};

/*
 * Fork the server into the calls' cgroup. It is the interpreter in `argv` or, if that is empty, a
 * copy of the executor.
 */
int fork_server_start(const struct fork_server_setup *setup);

/* Send the server the descriptors of the next call, which makes it fork. */
int fork_server_send_call(int server, const int descriptors[CALL_DESCRIPTORS]);
