/* The input of an operation. */
#pragma once

#include "fields.h"
#include "loop.h"

struct input {
    struct watch pipe;
    enum { INPUT_PIPE, INPUT_TERMINAL, INPUT_SOCKET } medium;
    bool expected; /* the descriptor comes later; keep the data until then */
    bool last, mid_line;
    uint64_t added, delivered;
    int error; /* of the write that failed */
    uint8_t *pending;
    size_t capacity, size, written;
};

void input_add(struct input *input, struct bytes data, bool last);

/* Writes what it can. Returns true once nothing is pending. What nobody will read is dropped. */
bool input_push(struct input *input);

/* Whether more is to come, and the reader has taken all that there was. */
bool input_is_used_up(const struct input *input);

void input_close(struct input *input);
