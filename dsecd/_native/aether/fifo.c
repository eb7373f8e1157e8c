/* Makes and removes FIFOs with random names in the sandbox's /dev. */
#include "fifo.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>

#include "common/kernel.h"
#include "common/scope.h"

#define DIRECTORY "/dev/.dsec"

/* Open a path without following any link, since the sandbox's root can put anything there. */
static int open_at(const char *path, int flags)
{
    int fd = open_resolving(AT_FDCWD, path, flags | O_CLOEXEC, 0, RESOLVE_NO_SYMLINKS);
    return fd < 0 ? -errno : fd;
}

static const char *name_of(const struct fifo *fifo)
{
    return fifo->path + sizeof DIRECTORY;
}

int fifo_make(struct fifo *fifo)
{
    unsigned long long random;
    TRY(getrandom(&random, sizeof random, 0));
    if (mkdir(DIRECTORY, 0711) < 0 && errno != EEXIST)
        return -errno;
    scoped_fd directory = open_at(DIRECTORY, O_PATH | O_DIRECTORY);
    PASS(directory);
    snprintf(fifo->path, sizeof fifo->path, DIRECTORY "/%016llx", random);
    TRY(mkfifoat(directory, name_of(fifo), 0600));
    scoped_fd fd = fifo_open(fifo, O_RDONLY);
    PASS(fd);
    TRY(fchmod(fd, 0666));
    return 0;
}

int fifo_open(const struct fifo *fifo, int flags)
{
    scoped_fd fd = open_at(fifo->path, flags | O_NONBLOCK | O_NOCTTY);
    PASS(fd);
    struct stat file;
    TRY(fstat(fd, &file));
    return S_ISFIFO(file.st_mode) ? take_fd(&fd) : -EINVAL;
}

void fifo_unlink(struct fifo *fifo)
{
    if (!*fifo->path)
        return;
    scoped_fd directory = open_at(DIRECTORY, O_PATH | O_DIRECTORY);
    unlinkat(directory, name_of(fifo), 0);
    rmdir(DIRECTORY);
    *fifo->path = '\0';
}
