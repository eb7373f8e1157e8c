/* Reading a folder's entries through a DIR that is closed when it goes out of scope. */
#pragma once

#include <dirent.h>
#include <fcntl.h>
#include <stdbool.h>
#include <string.h>

#include "scope.h"

static inline void close_listing(DIR **folder)
{
    int saved = errno;
    if (*folder)
        closedir(*folder);
    *folder = NULL;
    errno = saved;
}

#define scoped_folder __attribute__((cleanup(close_listing))) DIR *

/* Open the folder `name` without following a link there. Return NULL and set errno on failure. */
static inline DIR *open_listing(int parent, const char *name)
{
    scoped_fd fd = openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    DIR *folder = fd < 0 ? NULL : fdopendir(fd);
    if (folder)
        take_fd(&fd);
    return folder;
}

static inline bool is_dot(const char *name)
{
    return !strcmp(name, ".") || !strcmp(name, "..");
}
