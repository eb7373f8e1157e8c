/* Reads the daemon's requests. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct words {
    char *text;
    size_t size;
    char **list; /* ends with NULL */
};

extern int channel;

/* Gives -EPIPE once the daemon has gone. */
int input_take(void *data, size_t size);
int input_take_words(struct words *words, size_t size);
int input_copy(int fd, uint64_t size);

/* Makes the file that comes next, below a folder that no program has touched. */
int input_take_file(int folder);

int words_split(struct words *words);
void words_free(struct words *words);
