/*
 * Sessions. A session is a lasting shell that runs commands one at a time. Each of those commands
 * is an operation of its own, called an exec.
 */
#pragma once

#include "common/protocol.h"
#include "fields.h"

/* These handle a SESSION frame and a SESSION_EXEC frame. They return false if it is malformed. */
bool session_start(const uint8_t id[AETHER_ID_SIZE], struct fields *fields);
bool session_start_exec(const uint8_t id[AETHER_ID_SIZE], struct fields *fields);
