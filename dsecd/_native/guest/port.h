/* The guest's end of the port, and of the connection to aether that it carries. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "packets.h"

extern int port, aether;
extern bool is_child;  /* after a `fork` step */
extern bool is_quiesced; /* what aether sends is left waiting */

int port_open(void);

/* Reads once, and hands on each whole packet. */
int port_receive(void (*take)(enum packet_kind kind, const char *payload, size_t size));

int port_send(enum packet_kind kind, const void *payload, size_t size);

/* A plan's output, of any size. */
int output(const void *data, size_t size);
int output_flush(void);
