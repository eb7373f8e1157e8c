/*
 * A plan is a list of steps. On the wire, a step is its name and then its arguments, each ending
 * in a NUL. Steps hand descriptors to each other in slots, which are plain descriptor numbers.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define PLAN_MAX_SIZE (128 << 10)
#define PLAN_MAX_ACTIONS 1024
#define ACTION_MAX_ARGUMENTS 5

/* Slots from FIRST_FIXED_FD last for the launcher's life; those from FIRST_PLAN_FD, for one plan. */
#define FIRST_FIXED_FD 16
#define FIRST_PLAN_FD 24
#define LAST_FIXED_FD 255

/* Descriptors that come with a plan fill the slots from here. The first takes the reports. */
#define REPORT_FD FIRST_PLAN_FD
#define PLAN_MAX_DESCRIPTORS 8

union argument {
    const char *text;
    uint64_t number;
    int fd;
};

/* Returns 0, a negative errno, or in the launcher the pid of a child that goes on with the plan. */
typedef int action_function(const union argument *arguments);

struct action_type {
    const char *name;
    const char *signature; /* a letter for each argument: t text, n number, s slot, f slot or "-" */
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

/* Each list ends with an empty entry. */
extern const struct action_type file_actions[], mount_actions[], namespace_actions[], process_actions[];
extern const struct action_type guest_actions[] __attribute__((weak));

/* The plan points into `data`. After an error, `plan->count` is the index of the bad step. */
int plan_parse(struct plan *plan, const char *data, size_t size);

/* Takes a system call's result, and moves the descriptor to a slot. */
int move_fd(int fixed_fd, int fd);
