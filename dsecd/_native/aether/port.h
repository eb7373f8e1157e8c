/* Connections to ports on the sandbox's own loopback, which aether relays for the daemon. */
#pragma once

#include "common/protocol.h"
#include "fields.h"
#include "op.h"

/* Make a connected socket the operation's input and output, and take it over. */
void port_relay(struct op *op, int fd);

/* End an operation that relays a socket. */
void port_kill(struct op *op);

/* Handle a CONNECT frame. Return false if it is malformed. */
bool port_connect(const uint8_t id[AETHER_ID_SIZE], struct fields *fields);
