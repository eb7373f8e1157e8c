/* The actions on mounts. A TREE is the descriptor of a detached mount. */
#include <fcntl.h>
#include <limits.h>
#include <linux/mount.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "common/kernel.h"
#include "common/keyed.h"
#include "common/scope.h"
#include "plan.h"

#define DETACH 2 /* MNT_DETACH; in some C libraries its header clashes with <linux/mount.h> */

/* mount TYPE TARGET FLAGS OPTIONS: Mount a file system that needs no device. */
static int do_mount(const union argument *a)
{
    TRY(keyed_call(SYS_mount, a[0].text, a[1].text, a[0].text, a[2].number, a[3].text));
    return 0;
}

/*
 * bind SOURCE TARGET: Bind SOURCE with the mounts below it. Each keeps its attributes, such as
 * read-only.
 */
static int do_bind(const union argument *a)
{
    TRY(keyed_call(SYS_mount, a[0].text, a[1].text, NULL, MS_BIND | MS_REC, NULL));
    return 0;
}

/* restrict PATH ATTRIBUTES: Add MOUNT_ATTR_* flags to one mount. */
static int do_restrict(const union argument *a)
{
    struct mount_attr attributes = {.attr_set = a[1].number};
    TRY(keyed_call(SYS_mount_setattr, AT_FDCWD, a[0].text, 0, &attributes, sizeof attributes));
    return 0;
}

/* private PATH: Stop mount events from propagating in or out. */
static int do_private(const union argument *a)
{
    TRY(keyed_call(SYS_mount, NULL, a[0].text, NULL, MS_REC | MS_PRIVATE, NULL));
    return 0;
}

/* tree FD PATH: Make a detached bind mount, which can be carried to another mount namespace. */
static int do_tree(const union argument *a)
{
    long fd = keyed_call(SYS_open_tree, AT_FDCWD, a[1].text, OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC);
    return move_fd(a[0].fd, (int)fd);
}

/* idmap TREE USER_NAMESPACE: Show the mount's owners through that namespace's id map. */
static int do_idmap(const union argument *a)
{
    struct mount_attr attributes = {.attr_set = MOUNT_ATTR_IDMAP, .userns_fd = (unsigned)a[1].fd};
    TRY(keyed_call(SYS_mount_setattr, a[0].fd, "", AT_EMPTY_PATH, &attributes, sizeof attributes));
    return 0;
}

/* attach TREE AT PATH: Mount TREE on PATH, without following a link there. */
static int do_attach(const union argument *a)
{
    TRY(keyed_call(SYS_move_mount, a[0].fd, "", a[1].fd, a[2].text, MOVE_MOUNT_F_EMPTY_PATH));
    return 0;
}

/* move SOURCE TARGET: Move a mount, with those below it. That is cheaper than to copy them. */
static int do_move(const union argument *a)
{
    TRY(keyed_call(SYS_move_mount, AT_FDCWD, a[0].text, AT_FDCWD, a[1].text, 0));
    return 0;
}

static int open_exactly(int root, const char *path)
{
    return open_resolving(root, path, O_PATH | O_NOFOLLOW | O_CLOEXEC, 0,
                          RESOLVE_IN_ROOT | RESOLVE_NO_SYMLINKS);
}

static int put_on(int tree, int target)
{
    unsigned flags = MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_EMPTY_PATH;
    TRY(keyed_call(SYS_move_mount, tree, "", target, "", flags));
    return 0;
}

/* protect ROOT PATH: Make PATH read-only, with the mounts below it. No link is followed. */
static int do_protect(const union argument *a)
{
    scoped_fd target = open_exactly(a[0].fd, a[1].text);
    TRY(target);
    unsigned whole = AT_EMPTY_PATH | AT_RECURSIVE;
    scoped_fd tree =
        (int)keyed_call(SYS_open_tree, target, "", whole | OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC);
    TRY(tree);
    struct mount_attr attributes = {.attr_set = MOUNT_ATTR_RDONLY};
    TRY(keyed_call(SYS_mount_setattr, tree, "", whole, &attributes, sizeof attributes));
    return put_on(tree, target);
}

/*
 * cover ROOT PATH DIRECTORY FILE: Mount on PATH whichever of the two fits it. No link is followed.
 */
static int do_cover(const union argument *a)
{
    scoped_fd target = open_exactly(a[0].fd, a[1].text);
    TRY(target);
    struct stat found;
    TRY(fstat(target, &found));
    const char *source = a[S_ISDIR(found.st_mode) ? 2 : 3].text;
    scoped_fd tree =
        (int)keyed_call(SYS_open_tree, AT_FDCWD, source, OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC);
    TRY(tree);
    return put_on(tree, target);
}

/* subtree FD ROOT PATH: Do as `tree` does, with a path within ROOT. No link is followed. */
static int do_subtree(const union argument *a)
{
    scoped_fd source = open_exactly(a[1].fd, a[2].text);
    TRY(source);
    unsigned flags = AT_EMPTY_PATH | OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC;
    return move_fd(a[0].fd, (int)keyed_call(SYS_open_tree, source, "", flags));
}

/* Open one entry of a directory, which is first made with `mode` if it is missing. */
static int open_or_make(int directory, const char *name, mode_t mode)
{
    int fd = open_exactly(directory, name);
    if (fd < 0 && errno == ENOENT) {
        int status = S_ISDIR(mode) ? mkdirat(directory, name, mode & 07777)
                                   : mknodat(directory, name, mode, 0);
        if (status < 0 && errno != EEXIST)
            return -errno;
        fd = open_exactly(directory, name);
    }
    TRY(fd);
    return fd;
}

/*
 * graft TREE ROOT PATH: Mount TREE on PATH, and make what is missing of PATH. No link is followed,
 * since PATH may lead through a volume that a running sandbox can change.
 */
static int do_graft(const union argument *a)
{
    struct stat tree;
    TRY(fstat(a[0].fd, &tree));
    char path[PATH_MAX], *rest;
    if (snprintf(path, sizeof path, "%s", a[2].text) >= PATH_MAX)
        return -ENAMETOOLONG;
    scoped_fd place = open_exactly(a[1].fd, ".");
    TRY(place);
    for (char *name = strtok_r(path, "/", &rest), *next; name; name = next) {
        next = strtok_r(NULL, "/", &rest);
        bool is_directory = next || S_ISDIR(tree.st_mode);
        int inner = open_or_make(place, name, is_directory ? S_IFDIR | 0755 : S_IFREG | 0644);
        PASS(inner);
        close_fd(&place);
        place = inner;
    }
    struct stat found;
    TRY(fstat(place, &found));
    if (S_ISLNK(found.st_mode))
        return -ELOOP;
    return put_on(a[0].fd, place);
}

/* restrict-tree TREE ATTRIBUTES: Do as `restrict` does, also after TREE has been attached. */
static int do_restrict_tree(const union argument *a)
{
    struct mount_attr attributes = {.attr_set = a[1].number};
    TRY(keyed_call(SYS_mount_setattr, a[0].fd, "", AT_EMPTY_PATH, &attributes, sizeof attributes));
    return 0;
}

/*
 * pivot PATH: Make PATH the root, and drop every mount outside it. pivot_root(".", ".") stacks the
 * old root on the new one, from where it is unmounted.
 */
static int do_pivot(const union argument *a)
{
    TRY(chdir(a[0].text));
    TRY(keyed_call(SYS_pivot_root, ".", "."));
    TRY(keyed_call(SYS_umount2, ".", DETACH));
    TRY(chdir("/"));
    return 0;
}

const struct action_type mount_actions[] = {
    {"mount", "ttnt", do_mount},
    {"bind", "tt", do_bind},
    {"restrict", "tn", do_restrict},
    {"private", "t", do_private},
    {"tree", "st", do_tree},
    {"idmap", "ss", do_idmap},
    {"attach", "sft", do_attach},
    {"move", "tt", do_move},
    {"protect", "st", do_protect},
    {"cover", "sttt", do_cover},
    {"subtree", "sst", do_subtree},
    {"graft", "sst", do_graft},
    {"restrict-tree", "sn", do_restrict_tree},
    {"pivot", "t", do_pivot},
    {0},
};
