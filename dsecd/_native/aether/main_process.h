/*
 * Makes /proc/1 lead to the sandbox's main process.
 *
 * Under Docker, PID 1 is the container's main process, and programs log to /proc/1/fd/1 and read
 * /proc/1/environ. Here PID 1 is aether, which nothing may look into. So a directory of links
 * covers /proc/1, and those entries lead through one more link to the main process, or to an empty
 * stand-in. isolation/pid_1_view.py builds that directory.
 *
 * The sandbox can change that last link. So aether must reach its own descriptors by
 * /proc/thread-self, and never by /proc/self.
 */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "common/protocol.h"

/* The kernel's own /proc/1 is mounted here, below the directory that covers it. */
#define REAL_PID_1 "/.real"

/* Return whether an operation's id is the one that marks the main process. */
bool main_process_has_id(const uint8_t id[AETHER_ID_SIZE]);

/* Point the link at that process or, with 0, at the stand-in. Do nothing if there is no link. */
void main_process_set(pid_t pid);
