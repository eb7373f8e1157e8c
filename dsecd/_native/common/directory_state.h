/* Describing a directory's entries, so that a later description shows whether any has changed. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Both buffers come from malloc, and the caller frees them, also after a failure. */
struct directory_state {
    char *description; /* the inode and change time of the directory, and of each named entry */
    char *subdirectories; /* their names, each ended by a NUL */
    size_t description_size, subdirectories_size, entries;
};

/* Describe an open directory. Return 0 or a negative errno, which is -E2BIG after `most` entries. */
int describe_directory(int fd, size_t most, struct directory_state *state);

/*
 * Return whether a file system is known to set a file's change time at the first write through a
 * new mapping. tmpfs, for one, does not.
 */
bool dates_mapped_writes(int fd);
