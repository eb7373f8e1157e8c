/*
 * The user that an operation runs as, by the sandbox's own /etc/passwd and /etc/group. Nothing here
 * allocates, so it is safe between fork and exec.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

#define MAX_GROUPS 256

struct identity {
    uid_t uid;
    gid_t gid;
    size_t group_count;
    gid_t groups[MAX_GROUPS];
    char home[1024];
};

/* Set the user that an empty name stands for. Return -ENOENT if there is no such user. */
int identity_set_default(const char *user);

/*
 * Look up `user`, which is NAME or UID with an optional :GROUP or :GID. If the default user has
 * been removed from the files, it keeps the ids that it had at first.
 */
int identity_find(struct identity *identity, const char *user);

/* Make the calling process this user, ready to execute a program. */
int identity_assume(const struct identity *identity);

/* Make the calling thread access files as this user. */
int identity_assume_for_files(const struct identity *identity);
