/*
 * Plans, which the launcher and a VM's guest program run.
 *
 * A plan is a list of actions. On the wire, an action is its name and then its arguments, each
 * ending in a NUL. Actions hand descriptors to each other at fixed numbers, which the plan chooses.
 * The comment on each action's function begins with its name and arguments.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define PLAN_MAX_SIZE (128 << 10)
#define PLAN_MAX_ACTIONS 1024
#define ACTION_MAX_ARGUMENTS 5

/*
 * Descriptors from FIRST_FIXED_FD on last for the launcher's life. Those from FIRST_PLAN_FD on are
 * closed after each plan.
 */
#define FIRST_FIXED_FD 16
#define FIRST_PLAN_FD 24
#define LAST_FIXED_FD 255

/*
 * The descriptors that come with a plan are numbered from here. The outcome is reported on the
 * first.
 */
#define REPORT_FD FIRST_PLAN_FD
#define PLAN_MAX_DESCRIPTORS 8

union argument {
    const char *text;
    uint64_t number;
    int fd;
};

/*
 * Run one action. Return 0, a negative errno, or the pid of a child that has taken over the rest of
 * the plan.
 */
typedef int action_function(const union argument *arguments);

struct action_type {
    const char *name;
    /*
     * A letter for each argument: t is text, n a number, s a fixed descriptor, and f such a
     * descriptor or "-" for the working directory.
     */
    const char *signature;
    action_function *run;
};

struct action {
    const struct action_type *type;
    union argument arguments[ACTION_MAX_ARGUMENTS];
};

struct plan {
    size_t count;
    struct action actions[PLAN_MAX_ACTIONS];
};

/* Each of these lists ends with an empty entry. The last has a program's own actions. */
extern const struct action_type file_actions[], mount_actions[], namespace_actions[],
    process_actions[];
extern const struct action_type own_actions[];

/*
 * Parse a plan, which then points into `data`. After an error, `plan->count` is the index of the
 * bad action.
 */
int plan_parse(struct plan *plan, const char *data, size_t size);

/*
 * Move the descriptor that a system call has returned to a fixed number. If the call failed, return
 * its -errno.
 */
int move_fd(int fixed_fd, int fd);
