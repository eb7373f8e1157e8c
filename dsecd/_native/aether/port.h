/* Connections to the sandbox's own loopback. */
#pragma once

#include "common/protocol.h"
#include "fields.h"
#include "op.h"

/* Makes the operation carry a connected socket, which it takes. */
void port_relay(struct op *op, int fd);

/* Ends such an operation. */
void port_kill(struct op *op);

/* Handles a CONNECT frame. Returns false if it is malformed. */
bool port_connect(const uint8_t id[AETHER_ID_SIZE], struct fields *fields);
