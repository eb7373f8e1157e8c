/* Connections that programs in the sandbox make to the node, which aether accepts and relays. */
#pragma once

#include "common/protocol.h"
#include "fields.h"

/* Handle an ACCEPT frame. Return false if it is malformed. */
bool accept_start(const uint8_t id[AETHER_ID_SIZE], struct fields *fields);
