/* Pseudoterminals for commands. */
#pragma once

#include <sys/types.h>

#include "op.h"

int terminal_init(void);

/*
 * Make a new terminal the operation's input and first output. Return its far end, or a negative
 * errno.
 */
int terminal_open(struct op *op, uint32_t size, struct output_limits limits);

/* Set the window's size, which is given as rows << 16 | columns. */
void terminal_resize(const struct op *op, uint32_t size);

/* Return the foreground process group, which the terminal's keys would signal, or 0. */
pid_t terminal_foreground(const struct op *op);

void terminal_hang_up(struct op *op);
