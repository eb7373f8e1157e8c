/* Wrappers for the system calls that older C libraries lack. */
#pragma once

#include <linux/capability.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

/* These copy struct clone_args and struct open_how, whose headers clash with the C library's. */
struct clone_arguments {
    uint64_t flags, pidfd, child_tid, parent_tid, exit_signal, stack, stack_size, tls;
    uint64_t set_tid, set_tid_size, cgroup;
};

struct open_arguments {
    uint64_t flags, mode, resolve;
};

#ifndef CLONE_INTO_CGROUP
#define CLONE_INTO_CGROUP 0x200000000ULL
#endif

#ifndef RESOLVE_NO_XDEV
#define RESOLVE_NO_XDEV 0x01
#define RESOLVE_NO_MAGICLINKS 0x02
#define RESOLVE_NO_SYMLINKS 0x04
#define RESOLVE_IN_ROOT 0x10
#endif

/* Call openat2(2). `resolve` holds the RESOLVE_* flags that restrict how the path is walked. */
static inline int open_resolving(int directory, const char *path, int flags, unsigned mode,
                                 uint64_t resolve)
{
    struct open_arguments how = {.flags = (uint64_t)flags, .mode = mode, .resolve = resolve};
    return (int)syscall(SYS_openat2, directory, path, &how, sizeof how);
}

static inline int close_from_to(unsigned first, unsigned last)
{
    return (int)syscall(SYS_close_range, first, last, 0);
}

/*
 * Set a signal's disposition to SIG_DFL or SIG_IGN. Unlike signal(), this also works for the two
 * signals that the C library reserves for itself.
 */
static inline void set_disposition(int number, void (*disposition)(int))
{
    uintptr_t action[4] = {(uintptr_t)disposition};
    syscall(SYS_rt_sigaction, number, action, NULL, sizeof(uint64_t));
}

/* Set the capability sets of the calling thread alone. */
static inline int set_capabilities(uint64_t effective, uint64_t permitted, uint64_t inheritable)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct data[2] = {
        {(uint32_t)effective, (uint32_t)permitted, (uint32_t)inheritable},
        {(uint32_t)(effective >> 32), (uint32_t)(permitted >> 32), (uint32_t)(inheritable >> 32)},
    };
    return (int)syscall(SYS_capset, &header, data);
}

static inline uint64_t permitted_capabilities(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct data[2] = {{0}};
    syscall(SYS_capget, &header, data);
    return data[0].permitted | (uint64_t)data[1].permitted << 32;
}
