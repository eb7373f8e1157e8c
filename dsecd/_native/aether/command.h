/* Commands. Each is a process with its own input and outputs, and a timeout. */
#pragma once

#include "op.h"

/* The fields that a RUN frame and a SESSION_EXEC frame begin with. */
struct command_settings {
    uint32_t flags;
    uint64_t timeout_ms;
    struct output_limits limits;
};

struct command_settings command_take_settings(struct fields *fields);

/* Handle a RUN frame. Return false if it is malformed. */
bool command_start(const uint8_t id[AETHER_ID_SIZE], struct fields *fields);
