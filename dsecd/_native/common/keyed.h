/*
 * System calls that carry the key to the seccomp filter.
 *
 * Loading the filter costs as much as making a network namespace, so the launcher loads it once and
 * every sandbox inherits it. The launcher and aether still need a few of the calls that it forbids.
 * The filter lets those through only if the node's secret key is in the sixth argument, which none
 * of them uses. A sandbox that guessed the key would still lack the capabilities that the calls
 * need.
 */
#pragma once

#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

extern uint64_t filter_key;

/* Make a system call of up to five arguments, with the key as the sixth. */
#define keyed_call(...) keyed_call_(__VA_ARGS__, 0, 0, 0, 0, 0)
#define keyed_call_(number, a, b, c, d, e, ...) \
    syscall(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), filter_key)
