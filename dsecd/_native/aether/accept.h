/* Connections that programs in the sandbox make to the node. */
#pragma once

#include "common/protocol.h"
#include "fields.h"

/* Handles an ACCEPT frame. Returns false if it is malformed. */
bool accept_start(const uint8_t id[AETHER_ID_SIZE], struct fields *fields);
