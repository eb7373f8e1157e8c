/* Project quotas on ext4 and XFS. Each function returns 0 or a negative errno. */
#pragma once

#include <stdint.h>

/* Succeed if the directory's file system enforces project quotas. */
int quota_probe(const char *directory);

/* Make an empty directory, and all that is later put in it, a project with these limits. */
int quota_set(const char *directory, uint32_t project, uint64_t bytes, uint64_t entries);

/* Lift the limits of the directory's project, unless its id is below `first_project`. */
int quota_clear(const char *directory, uint32_t first_project);
