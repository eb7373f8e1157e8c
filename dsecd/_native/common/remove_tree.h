#pragma once

#include <stdatomic.h>

/*
 * Removes a folder and all below it, at any depth, following no link. Nothing else may be writing
 * there. A missing folder is no error. Returns 0 or a negative errno. It stops with -EXDEV at a
 * mount point, and touches nothing that is mounted there.
 */
int remove_tree(const char *path);

/*
 * The same inside a sandbox, where it enters mounts as `rm -r` would. Others may be writing there,
 * so it may fail, or go on until it is cancelled.
 */
int remove_tree_at(int folder, const char *name, const atomic_bool *cancelled);

/* The same for a cgroup, whose files go with their folder. Gives -EBUSY while a process remains. */
int remove_cgroup_tree(const char *path);
