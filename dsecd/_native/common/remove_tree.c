/* Removes a tree by recursion of bounded depth, through descriptors and never by long paths. */
#include "remove_tree.h"

#include <stdio.h>
#include <sys/stat.h>

#include "directory.h"
#include "kernel.h"
#include "scope.h"

/*
 * A sandbox can nest directories without end. Any that lie deeper than this are moved to the top of
 * the tree, and removed from there.
 */
#define MAX_DEPTH 32

struct removal {
    bool cgroup;
    bool crosses_mounts;
    int top;
    unsigned long moved;
    const atomic_bool *cancelled;
};

/* Move a directory that lies too deep to the top of the tree, under a name that is free. */
static int move_to_top(struct removal *removal, int parent, const char *name)
{
    for (;;) {
        char new_name[32];
        snprintf(new_name, sizeof new_name, "deep-%lu", removal->moved++);
        if (renameat(parent, name, removal->top, new_name) == 0)
            return 0;
        if (errno != EEXIST && errno != ENOTEMPTY && errno != ENOTDIR)
            return -errno;
    }
}

static int remove_directory(struct removal *removal, int parent, const char *name, int depth);

static int remove_entries(struct removal *removal, DIR *directory, int depth)
{
    int fd = dirfd(directory);
    for (struct dirent *entry; (entry = readdir(directory));) {
        const char *name = entry->d_name;
        if (removal->cancelled && *removal->cancelled)
            return -ECANCELED;
        if (is_dot(name))
            continue;
        if (entry->d_type != DT_DIR) {
            if (removal->cgroup || unlinkat(fd, name, 0) == 0 || errno == ENOENT)
                continue;
            if (errno != EISDIR)
                return -errno;
        }
        PASS(remove_directory(removal, fd, name, depth + 1));
    }
    return 0;
}

static int remove_directory(struct removal *removal, int parent, const char *name, int depth)
{
    if (unlinkat(parent, name, AT_REMOVEDIR) == 0 || errno == ENOENT)
        return 0;
    bool is_mount_point = errno == EBUSY && !removal->cgroup;
    if (is_mount_point && !removal->crosses_mounts)
        return -EXDEV;
    if (depth > MAX_DEPTH)
        return move_to_top(removal, parent, name);

    /* The check above is not enough, since a mount may have appeared after it. */
    uint64_t resolve = depth == 0 || removal->crosses_mounts ? 0 : RESOLVE_NO_XDEV;
    int flags = O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC;
    scoped_fd fd = open_resolving(parent, name, flags, 0, resolve);
    scoped_directory directory = fd < 0 ? NULL : fdopendir(fd);
    if (!directory)
        return -errno;
    take_fd(&fd);
    if (depth == 0)
        removal->top = dirfd(directory);

    int status;
    unsigned long moved;
    do {
        moved = removal->moved;
        status = remove_entries(removal, directory, depth);
        rewinddir(directory);
    } while (status == 0 && depth == 0 && removal->moved != moved);
    PASS(status);
    TRY(unlinkat(parent, name, AT_REMOVEDIR));
    return 0;
}

int remove_tree(const char *path)
{
    return remove_directory(&(struct removal){.cgroup = false}, AT_FDCWD, path, 0);
}

int remove_tree_at(int directory, const char *name, const atomic_bool *cancelled)
{
    struct removal removal = {.crosses_mounts = true, .cancelled = cancelled};
    return remove_directory(&removal, directory, name, 0);
}

int remove_cgroup_tree(const char *path)
{
    return remove_directory(&(struct removal){.cgroup = true}, AT_FDCWD, path, 0);
}
