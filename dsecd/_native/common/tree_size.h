/* Measuring the disk space that a tree of directories takes. */
#pragma once

#include <stdint.h>

struct tree_size {
    uint64_t bytes, entries;
};

/*
 * Add to `size` what a directory and all below it take on the disk, at any depth, following no
 * link. Return 0 or a negative errno, which is -EAGAIN if a directory was moved while the walk was
 * inside it. The walk stops early once either amount reaches `enough`, since a tree can grow as
 * fast as it is walked.
 */
int measure_tree(const char *path, struct tree_size enough, struct tree_size *size);
