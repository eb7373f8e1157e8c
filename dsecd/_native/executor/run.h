/* Watches one run, keeps its output, and answers the daemon. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "common/cpu_wait.h"
#include "messages.h"
#include "outputs.h"

struct run {
    struct executor_request request;
    struct executor_reply reply;
    int server;
    bool is_call; /* or else the start of the parent */
    int pipes[OUTPUT_COUNT];
    uint64_t cpu_before, kills_before;
    bool counts_stalls;
    struct stalls {
        uint64_t cpu_ns, memory_ns, io_ns;
    } stalls_before;
    struct cpu_wait cpu_wait;
};

/* `memory` is the v1 memory cgroup, or -1. */
int run_init(int cgroup, int memory);

/* Waits until the child that the parent has forked says on `line` that it is ready. */
int run_await_child(int call_socket);

void run_begin(struct run *run);

/* Returns when the parent has news, or has died. By then the limits have been enforced. */
int run_watch(struct run *run);

/* `paths` are the files to send back. */
int run_answer(struct run *run, char **paths);
