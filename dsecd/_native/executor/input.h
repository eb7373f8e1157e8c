/* Reads the daemon's requests from the channel. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* A list of NUL-terminated strings. */
struct words {
    char *text;
    size_t size;
    char **list; /* ends with NULL */
};

extern int channel;

/* Read exactly `size` bytes. Return -EPIPE once the daemon has gone. */
int input_take(void *data, size_t size);
int input_take_words(struct words *words, size_t size);

/* Copy the next `size` bytes of the request to a descriptor. */
int input_copy(int fd, uint64_t size);

/* Create the file that comes next in the request, below a directory that no program has touched. */
int input_take_file(int directory);

int words_split(struct words *words);
void words_free(struct words *words);
