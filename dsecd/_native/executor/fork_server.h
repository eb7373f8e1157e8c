/* Starts the parent, and hands it calls. `forks.h` has what it does. */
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
    uint64_t stack_size; /* or 0 for the usual */
    char **argv, **environment;
    int descriptors[SERVER_CHANNEL + 1];
};

int fork_server_start(const struct fork_server_setup *setup);
int fork_server_send_call(int server, const int descriptors[CALL_DESCRIPTORS]);
