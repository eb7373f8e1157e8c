/*
 * A plan is a list of steps. On the wire, a step is its name and then its arguments, each ending
 * in a NUL. Steps hand descriptors to each other in slots, which are plain descriptor numbers.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define PLAN_MAX_SIZE (128 << 10)
#define PLAN_MAX_STEPS 1024
#define STEP_MAX_ARGUMENTS 5

/* Slots from FIRST_SLOT last for the launcher's life; those from FIRST_PLAN_SLOT, for one plan. */
#define FIRST_SLOT 16
#define FIRST_PLAN_SLOT 24
#define LAST_SLOT 255

/* Descriptors that come with a plan fill the slots from here. The first takes the reports. */
#define REPORT_SLOT FIRST_PLAN_SLOT
#define PLAN_MAX_DESCRIPTORS 8

union argument {
    const char *text;
    uint64_t number;
    int fd;
};

/* Returns 0, a negative errno, or in the launcher the pid of a child that goes on with the plan. */
typedef int step_function(const union argument *arguments);

struct step_type {
    const char *name;
    const char *signature; /* a letter for each argument: t text, n number, s slot, f slot or "-" */
    step_function *run;
};

struct step {
    const struct step_type *type;
    union argument arguments[STEP_MAX_ARGUMENTS];
};

struct plan {
    size_t count;
    struct step steps[PLAN_MAX_STEPS];
};

/* Each list ends with an empty entry. */
extern const struct step_type file_steps[], mount_steps[], namespace_steps[], process_steps[];
extern const struct step_type guest_steps[] __attribute__((weak));

/* The plan points into `data`. After an error, `plan->count` is the index of the bad step. */
int plan_parse(struct plan *plan, const char *data, size_t size);

/* Takes a system call's result, and moves the descriptor to a slot. */
int fill_slot(int slot, int fd);
