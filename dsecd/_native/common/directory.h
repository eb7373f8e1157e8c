/* Reading a directory's entries through a DIR that is closed when it goes out of scope. */
#pragma once

#include <dirent.h>
#include <fcntl.h>
#include <stdbool.h>
#include <string.h>

#include "scope.h"

static inline void close_listing(DIR **directory)
{
    int saved = errno;
    if (*directory)
        closedir(*directory);
    *directory = NULL;
    errno = saved;
}

#define scoped_directory __attribute__((cleanup(close_listing))) DIR *

/*
 * Open the directory `name` without following a link there. Return NULL and set errno on failure.
 */
static inline DIR *open_listing(int parent, const char *name)
{
    scoped_fd fd = openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    DIR *directory = fd < 0 ? NULL : fdopendir(fd);
    if (directory)
        take_fd(&fd);
    return directory;
}

static inline bool is_dot(const char *name)
{
    return !strcmp(name, ".") || !strcmp(name, "..");
}
