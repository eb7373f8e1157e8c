/* The file calls that read and write one file. */
#pragma once

#include <sys/stat.h>

#include "worker.h"

/* As a mode, this keeps that of an existing file, and gives a new file the usual one. */
#define MODE_DEFAULT UINT64_MAX

/* Send a file's content. The job's argument is the most bytes that the file may hold. */
job_function file_read;

/* Write the job's input to a file. The job's argument is the mode. */
job_function file_write;

/*
 * Open a regular file, and stat it. FIFOs, devices and sockets are refused, since they may block or
 * never end.
 */
int file_open_plain(struct job *job, int directory, const char *path, int flags, struct stat *file);

/* What file_store puts in a file. `write` produces the bytes. */
struct content {
    int (*write)(struct job *job, struct content *content, int to);
    uint64_t mode;
    const struct timespec *times; /* as futimens takes them, or NULL */
    bool replaces_anything; /* even a link, a special file, or a file that the user cannot write */
    const uint32_t *owner;  /* a uid and a gid, or NULL */
};

/* Give an open file or directory the owner, the mode and the times that `content` has. */
int file_set_metadata(int fd, const struct content *content);

/* Give the file its new content, or on failure leave it as it was. */
int file_store(struct job *job, int directory, const char *name, struct content *content);

/* file_temp_name makes a random name of this size, for a file that is not ready yet. */
#define TEMP_NAME_SIZE 24
int file_temp_name(char name[TEMP_NAME_SIZE]);
