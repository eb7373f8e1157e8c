/*
 * Takes the system calls that the filter hands over, by seccomp's user notification. Some are
 * refused and recorded, some go ahead once aether has had its say, and some aether answers itself.
 *
 * A caller's memory and descriptors can change after aether has looked at them. So a call is let
 * through only for what is in its registers, and otherwise aether makes the call with its own copy.
 */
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

/* Takes the filter's listener, or -1. */
int notifications_init(int listener);

/* Handles a call if one is waiting, without the event loop. */
void notifications_serve(void);

/* Ends the call with a result, or a negative errno. Any thread may use this and those below. */
void call_return(const struct call *call, long result);

/* Lets the kernel make the call. Returns false if a signal has interrupted it meanwhile. */
bool call_continue(const struct call *call);

/* These copy from and to the caller's memory, and return 0 or a negative errno. */
int call_read(const struct call *call, uint64_t address, void *data, size_t size);
int call_write(const struct call *call, uint64_t address, const void *data, size_t size);

/* Gives the caller a copy of a descriptor, and returns its number there or a negative errno. */
int call_give_descriptor(const struct call *call, int fd, bool closes_on_exec);

/* The user whose rights the caller has over files, or -1 if it has gone. */
uid_t call_user(const struct call *call);
