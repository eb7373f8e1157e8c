/*
 * Reads the fields of a frame's payload. A short or malformed field sets `bad`, and later reads
 * give empty values, so a caller needs to check only once, at the end.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct fields {
    const uint8_t *next;
    size_t left;
    bool bad;
};

struct bytes {
    const uint8_t *data;
    size_t size;
};

uint32_t take_u32(struct fields *fields);
uint64_t take_u64(struct fields *fields);

/* Take an operation's id. */
const uint8_t *take_id(struct fields *fields);

/* Take a u32 size and that many bytes. */
struct bytes take_bytes(struct fields *fields);

/* Take sized bytes whose only NUL is their last. */
const char *take_text(struct fields *fields);

/*
 * Take sized bytes that hold any number of NUL-terminated strings. Return a NULL-terminated array,
 * which the caller frees. It has a spare entry at each end, so the strings start at index 1.
 */
const char **take_texts(struct fields *fields);
