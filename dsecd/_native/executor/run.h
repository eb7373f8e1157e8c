/*
 * Watches one run, which is a call or the start of the fork server. It enforces the limits,
 * measures the run, and answers the daemon.
 */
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
    bool is_call; /* false for the start of the fork server */
    int pipes[OUTPUT_COUNT];
    uint64_t cpu_before, kills_before;
    bool counts_stalls;
    struct stalls {
        uint64_t cpu_ns, memory_ns, io_ns;
    } stalls_before;
    struct cpu_wait cpu_wait;
};

/* Open the files of the calls' cgroup. `memory` is the v1 memory cgroup, or -1. */
int run_init(int cgroup, int memory);

/* Wait until the child that the server has forked says on its socket that it is ready. */
int run_await_child(int call_socket);

/* Start the run's clock and counters. */
void run_begin(struct run *run);

/* Enforce the limits until the fork server reports the run's end, or dies. */
int run_watch(struct run *run);

/* Send the daemon the reply, the outputs, and the files at `paths`. */
int run_answer(struct run *run, char **paths);
