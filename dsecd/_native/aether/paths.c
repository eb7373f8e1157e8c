/* Resolves the sandbox's paths with openat2(2), and refuses those that lead into aether. */
#include "paths.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "common/kernel.h"
#include "common/scope.h"
#include "main_process.h"

#define MAX_LINKS 40

/* Return whether an open file is an entry in /proc of one of aether's own threads. */
static bool belongs_to_aether(int fd)
{
    struct statfs system;
    if (fstatfs(fd, &system) == 0 && system.f_type != PROC_SUPER_MAGIC)
        return false;
    char link[48], target[64] = "";
    snprintf(link, sizeof link, "/proc/thread-self/fd/%d", fd);
    if (readlink(link, target, sizeof target - 1) < 0)
        return true;
    int task, length = 0;
    if (sscanf(target, "/proc/%9d%n", &task, &length) != 1 ||
        syscall(SYS_tgkill, getpid(), task, 0))
        return false;
    /* /proc/net and /proc/mounts lead here, and describe the whole sandbox. */
    const char *rest = target + length;
    if (!strncmp(rest, REAL_PID_1, strlen(REAL_PID_1)))
        rest += strlen(REAL_PID_1);
    return strncmp(rest, "/net/", 5) && strcmp(rest, "/mounts") && strcmp(rest, "/mountinfo");
}

int path_open(int directory, const char *path, int flags, mode_t mode)
{
    /* A FIFO or a lease would block the open itself. */
    flags |= flags & O_PATH ? O_CLOEXEC : O_CLOEXEC | O_NONBLOCK | O_NOCTTY;
    scoped_fd fd = open_resolving(directory, path, flags, mode, RESOLVE_NO_MAGICLINKS);
    TRY(fd);
    return belongs_to_aether(fd) ? -EACCES : take_fd(&fd);
}

static int open_directory(int parent, const char *path)
{
    return path_open(parent, path, O_PATH | O_DIRECTORY, 0);
}

int path_make_directories(const char *path)
{
    scoped_fd directory = open_directory(AT_FDCWD, path);
    if (directory != -ENOENT)
        return take_fd(&directory);

    char copy[PATH_MAX];
    if (strlen(path) >= sizeof copy)
        return -ENAMETOOLONG;
    PASS(directory = open_directory(AT_FDCWD, "/"));
    for (char *rest = strcpy(copy, path); rest;) {
        const char *name = strsep(&rest, "/");
        if (!*name)
            continue;
        scoped_fd parent = take_fd(&directory);
        if ((directory = open_directory(parent, name)) == -ENOENT) {
            if (mkdirat(parent, name, 0777) < 0 && errno != EEXIST)
                return -errno;
            directory = open_directory(parent, name);
        }
        PASS(directory);
    }
    return take_fd(&directory);
}

/* Move the last component of `path` to `name`, and point `directory` at what remains. */
static int split(char *path, const char **directory, char name[NAME_MAX + 1])
{
    char *slash = strrchr(path, '/');
    const char *last = slash ? slash + 1 : path;
    if (!*last || !strcmp(last, ".") || !strcmp(last, ".."))
        return -EISDIR;
    if (strlen(last) > NAME_MAX)
        return -ENAMETOOLONG;
    strcpy(name, last);
    if (slash)
        slash[1] = '\0';
    *directory = slash ? path : ".";
    return 0;
}

int path_parent(const char *path, char name[NAME_MAX + 1], bool make)
{
    char copy[PATH_MAX];
    const char *parent;
    if (strlen(path) >= sizeof copy)
        return -ENAMETOOLONG;
    PASS(split(strcpy(copy, path), &parent, name));
    return make ? path_make_directories(parent) : open_directory(AT_FDCWD, parent);
}

int path_locate(const char *path, char name[NAME_MAX + 1])
{
    char current[PATH_MAX];
    const char *parent;
    scoped_fd directory = path_parent(path, name, true);
    PASS(directory);

    for (int links = 0; links < MAX_LINKS; links++) {
        ssize_t size = readlinkat(directory, name, current, sizeof current - 1);
        if (size < 0)
            return errno == EINVAL || errno == ENOENT ? take_fd(&directory) : -errno;
        current[size] = '\0';
        PASS(split(current, &parent, name));
        scoped_fd previous = take_fd(&directory);
        PASS(directory = open_directory(previous, parent));
    }
    return -ELOOP;
}
