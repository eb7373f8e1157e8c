/* Reading and writing one file. */
#pragma once

#include <sys/stat.h>

#include "worker.h"

/* Given as the mode to keep an old file's, and to give a new one the usual. */
#define MODE_DEFAULT UINT64_MAX

/* The job's argument is the most bytes that the file may hold. */
job_function file_read;

/* The job's argument is the mode. */
job_function file_write;

/* FIFOs, devices and sockets are refused, since they may block or never end. */
int file_open_plain(struct job *job, int folder, const char *path, int flags, struct stat *file);

struct content {
    int (*write)(struct job *job, struct content *content, int to);
    uint64_t mode;
    const struct timespec *times; /* as futimens takes them, or NULL */
    bool replaces_anything;       /* a link, a special file, or a file that the user cannot write */
};

/* Gives the file its new content, or leaves it as it was. */
int file_store(struct job *job, int folder, const char *name, struct content *content);

/* A name for a file that is not ready yet. */
#define TEMP_NAME_SIZE 24
int file_temp_name(char name[TEMP_NAME_SIZE]);
