/*
 * A system call that waits for aether's answer (see seccomp_unotify(2)), and the means to inspect
 * its caller.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

struct call {
    uint64_t id;
    pid_t thread;
    long number; /* the call's number on aether's own architecture, if it has one there */
    bool is_32_bit;
    uint64_t arguments[6];
};

/* The seccomp filter's listener, on which all calls arrive. */
extern int call_listener;

/*
 * End the call with a result or a negative errno. A proxy (see syscall_proxy.h) may also use
 * this function and those below.
 */
void call_return(const struct call *call, long result);

/* Let the kernel make the call. Return false if a signal has interrupted it meanwhile. */
bool call_continue(const struct call *call);

/* These copy from and to the caller's memory, and return 0 or a negative errno. */
int call_read(const struct call *call, uint64_t address, void *data, size_t size);
int call_write(const struct call *call, uint64_t address, const void *data, size_t size);

/* Give the caller a copy of a descriptor. Return its number there, or a negative errno. */
int call_give_descriptor(const struct call *call, int fd, bool closes_on_exec);

/* call_user and call_group return the caller's file system ids, or NO_ID if it has gone. */
#define NO_ID ((uid_t)-1)
uid_t call_user(const struct call *call);
gid_t call_group(const struct call *call);
