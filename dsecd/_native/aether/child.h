/* What a command's process does between fork and exec. */
#pragma once

#include "cgroup.h"
#include "common/oom_score.h"
#include "common/protocol.h"
#include "fields.h"

/* The C library keeps this signal for cancelling threads, and never leaves it blocked. */
#define UNBLOCKABLE_SIGNAL 32

struct child {
    const char *user, *cwd;
    const char **argv, **environment; /* arrays as take_texts returns them */
    bool shell, terminal;
    int stdio[3];
    const struct cgroup *cgroup;
    int report; /* a pipe for a child_failure if the command cannot start; exec closes it */
};

/* Whether commands offer their memory to kernel samepage merging (KSM). */
enum sharing { SHARING_NONE, SHARING_KSM, SHARING_KSM_AT_FIXED_ADDRESSES };

/* These apply to every command of the sandbox. */
extern enum sharing child_sharing;
extern struct oom_score child_oom_score;

struct child_failure {
    enum failure failure;
    int error;
};

/* Read the user, directory, arguments and variables from a frame. Free them with child_free. */
struct child child_take(struct fields *fields, uint32_t flags);
void child_free(struct child *child);

/* Fork a process that runs the command in `cgroup`. Return its pid, or -1 with errno set. */
pid_t child_start(const struct child *child, struct cgroup *cgroup);
