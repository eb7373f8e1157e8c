/* Removing trees of directories that a hostile program may have shaped. */
#pragma once

#include <stdatomic.h>

/*
 * Remove a directory and all below it, at any depth, following no link. Nothing else may be writing
 * there. Return 0 or a negative errno. A missing directory is no error. At a mount point the
 * removal stops with -EXDEV, and touches nothing that is mounted there.
 */
int remove_tree(const char *path);

/*
 * Remove a tree inside a sandbox, entering mounts as `rm -r` would. Others may be writing there, so
 * the removal may fail, or go on until `cancelled` is set.
 */
int remove_tree_at(int directory, const char *name, const atomic_bool *cancelled);

/*
 * Remove a tree of cgroups, whose files go with their directories. Return -EBUSY while a process
 * remains in one.
 */
int remove_cgroup_tree(const char *path);
