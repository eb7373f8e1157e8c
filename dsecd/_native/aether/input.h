/*
 * The input of an operation: bytes from the daemon, buffered until a pipe, terminal or socket takes
 * them.
 */
#pragma once

#include "fields.h"
#include "loop.h"

struct input {
    struct watch pipe;
    enum { INPUT_PIPE, INPUT_TERMINAL, INPUT_SOCKET } medium;
    bool expected; /* the descriptor comes later, and the data is buffered until then */
    bool last, mid_line;
    uint64_t added, delivered;
    int error; /* the errno of the write that failed */
    uint8_t *pending;
    size_t capacity, size, written;
};

/* Write or buffer more data. `last` says that the input ends with it. */
void input_add(struct input *input, struct bytes data, bool last);

/*
 * Write as much as possible, and return true once nothing is pending. Data that nobody will read is
 * dropped.
 */
bool input_push(struct input *input);

/* Return whether more input is to come, and the reader has taken all that there was. */
bool input_is_used_up(const struct input *input);

void input_close(struct input *input);
