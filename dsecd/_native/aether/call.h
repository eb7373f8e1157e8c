/* A system call that waits for aether's answer, and the means to look at its caller. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

struct call {
    uint64_t id;
    pid_t thread;
    long number; /* that of the same call in aether's own architecture, where there is one */
    bool is_32_bit;
    uint64_t arguments[6];
};

/* The filter's listener, on which all calls arrive. */
extern int call_listener;

/* Ends the call with a result, or a negative errno. A deputy too may use this and those below. */
void call_return(const struct call *call, long result);

/* Lets the kernel make the call. Returns false if a signal has interrupted it meanwhile. */
bool call_continue(const struct call *call);

/* These copy from and to the caller's memory, and return 0 or a negative errno. */
int call_read(const struct call *call, uint64_t address, void *data, size_t size);
int call_write(const struct call *call, uint64_t address, const void *data, size_t size);

/* Gives the caller a copy of a descriptor, and returns its number there or a negative errno. */
int call_give_descriptor(const struct call *call, int fd, bool closes_on_exec);

/* The user and the group whose rights the caller has over files, or NO_ID if it has gone. */
#define NO_ID ((uid_t)-1)
uid_t call_user(const struct call *call);
gid_t call_group(const struct call *call);
