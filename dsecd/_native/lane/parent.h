/*
 * The parent forks each call, and says how it ended. It is the image's own interpreter, running
 * `dsecd/fncalls/warm_parent.py`, or for other programs `cold_parent` here. Both go like this:
 *
 *   1. It says that it is ready, with an empty `struct parent_news`.
 *   2. It gets a byte, with `CALL_DESCRIPTORS`, and forks into the room.
 *   3. The child gives up all privilege, sends a byte on its line, and waits for a message there:
 *      a uint64_t size for its stack, and its arguments. It answers only if exec fails, with errno.
 *   4. The parent sends `struct parent_news`, and goes back to 2.
 */
#pragma once

#include <stdint.h>

#include "aether/identity.h"
#include "room.h"

#define PARENT_CHANNEL 3
#define MAX_JOINS 3

/* The three standard ones and the line come before the namespaces. */
enum { CALL_LINE = 3, CALL_NAMESPACES, CALL_DESCRIPTORS = CALL_NAMESPACES + NAMESPACE_COUNT };

struct parent_news {
    uint32_t wait_status, exec_error;
    uint64_t peak_kib;
};

struct parent_setup {
    int cgroup, joins[MAX_JOINS];
    size_t join_count;
    struct identity identity;
    char **argv, **environment;
    int descriptors[PARENT_CHANNEL + 1];
};

int parent_start(const struct parent_setup *setup);
int parent_send_call(int parent, const int descriptors[CALL_DESCRIPTORS]);
