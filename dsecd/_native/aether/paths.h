/*
 * Opening paths in the sandbox.
 *
 * The sandbox chooses where its links lead, and /proc/self is aether here. So these functions
 * follow none of /proc's magic links, and open none of aether's own entries there. Each returns a
 * descriptor or a negative errno.
 */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

int path_open(int directory, const char *path, int flags, mode_t mode);

/* Open a directory with O_PATH, making it and its parents as needed. */
int path_make_directories(const char *path);

/*
 * Store the last component of `path` in `name`, and open its directory with O_PATH. With `make`,
 * make that directory if it is missing.
 */
int path_parent(const char *path, char name[NAME_MAX + 1], bool make);

/*
 * Find where a file written to `path` would lie, through any links. Make the missing parents of
 * `path`, store the file's name in `name`, and open its directory with O_PATH.
 */
int path_locate(const char *path, char name[NAME_MAX + 1]);
