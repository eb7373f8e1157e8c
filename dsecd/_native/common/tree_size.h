/* Measuring the disk space that a tree of folders takes. */
#pragma once

#include <stdint.h>

struct tree_size {
    uint64_t bytes, entries;
};

/*
 * Add to `size` what a folder and all below it take on the disk, at any depth, following no link.
 * Return 0 or a negative errno, which is -EAGAIN if a folder was moved while the walk was inside
 * it. The walk stops early once either amount reaches `enough`, since a tree can grow as fast as it
 * is walked.
 */
int measure_tree(const char *path, struct tree_size enough, struct tree_size *size);
