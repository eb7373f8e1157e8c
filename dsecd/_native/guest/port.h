/* The guest's end of the virtio-serial port, and of the connection to aether that it carries. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "packets.h"

extern int port, aether;
extern bool is_child;  /* true in the child of a `fork` action */
extern bool is_quiesced; /* what aether sends is left unread */

int port_open(void);

/* Read from the port once, and call `take` with each whole packet. */
int port_receive(void (*take)(enum packet_kind kind, const char *payload, size_t size));

int port_send(enum packet_kind kind, const void *payload, size_t size);

/* Add to the running plan's output, which may have any size. */
int output(const void *data, size_t size);
int output_flush(void);
