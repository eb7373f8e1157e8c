/*
 * The file calls that describe, list and remove entries. docs/protocol.md gives the records'
 * format.
 */
#pragma once

#include <stdio.h>
#include <sys/stat.h>

#include "worker.h"

/*
 * The record of one entry. Its name follows, and then a link's target. A mode of 0 ends a
 * directory.
 */
struct entry {
    uint32_t mode, uid, gid;
    uint16_t name_size, target_size;
    uint64_t size;
    int64_t modified_ns;
};

static inline void close_file(FILE **file)
{
    if (*file)
        fclose(*file);
}

#define scoped_file __attribute__((cleanup(close_file))) FILE *

/* Wrap one of the job's pipes in a buffered stream, which takes over the descriptor. */
FILE *entry_stream(int *fd, const char *mode);

/* Write an entry's record. If `file` is a symbolic link, `link` is its name in `directory`. */
int entry_put(FILE *to, const char *name, const struct stat *file, int directory, const char *link);

/* Open the job's path with O_PATH, and stat it. Follow a link there only if the job says so. */
int entry_open(const struct job *job, struct stat *file);

job_function entry_stat, entry_list;

/* Remove an entry. The job's argument says whether a directory goes with all that it holds. */
job_function entry_remove;
