/* Sessions: a lasting shell, and the turns in which it runs commands, one at a time. */
#pragma once

#include "common/protocol.h"
#include "fields.h"

/* These handle a SESSION frame and a TURN frame. They return false if it is malformed. */
bool session_start(const uint8_t id[AETHER_ID_SIZE], struct fields *fields);
bool session_start_exec(const uint8_t id[AETHER_ID_SIZE], struct fields *fields);
