/* Inspects the traced shell's system calls, at the stops on their entry and exit. */
#include "shell_trace.h"

#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shell.h"

/* The kernel's own result for an interrupted call. Tracers see it, and programs do not. */
#define ERESTARTSYS 512
#define SYSCALL_STOP (SIGTRAP | 0x80)
#define ARCH_64_BIT 0x80000000U
#define OPEN_CHANGES_FILE (O_WRONLY | O_RDWR | O_CREAT | O_TRUNC)

/*
 * Return whether a system call is one by which a shell runs a command, as opposed to one that it
 * makes on the way to its trap. On that way it reports a killed job on descriptor 2, and bash
 * passes a child's SIGINT on to itself.
 */
static bool has_effect(pid_t shell, uint64_t call, const uint64_t *arguments)
{
    switch (call) {
#ifdef SYS_fork /* arm64 has none of these three */
    case SYS_open:
        return arguments[1] & OPEN_CHANGES_FILE;
    case SYS_fork:
    case SYS_vfork:
#endif
    case SYS_clone:
    case SYS_clone3:
    case SYS_execve:
    case SYS_chdir:
    case SYS_umask:
    case SYS_setrlimit:
    case SYS_socket:
        return true;
    case SYS_prlimit64:
        return arguments[2] != 0;
    case SYS_openat:
        return arguments[2] & OPEN_CHANGES_FILE;
    case SYS_write:
    case SYS_writev:
        return (int)arguments[0] != STDERR_FILENO;
    case SYS_kill:
        return (pid_t)arguments[0] != shell || (int)arguments[1] != SIGINT;
    default:
        return false;
    }
}

/* Return whether a system call is the test of a path with which the shell's trap begins. */
static bool begins_trap(pid_t shell, uint64_t call, const uint64_t *arguments)
{
    uint64_t address = call == SYS_newfstatat || call == SYS_statx ? arguments[1] : 0;
#ifdef SYS_stat
    if (call == SYS_stat)
        address = arguments[0];
#endif
    char path[sizeof TRAP_TESTED_PATH];
    struct iovec here = {path, sizeof path}, there = {(void *)(uintptr_t)address, sizeof path};
    return address && process_vm_readv(shell, &here, 1, &there, 1, 0) == (ssize_t)sizeof path &&
           memcmp(path, TRAP_TESTED_PATH, sizeof path) == 0;
}

static void on_call_entered(struct shell_trace *trace, uint64_t call, const uint64_t *arguments)
{
    pid_t pid = trace->shell->pid;
    trace->call = call;
    if (call == SYS_rt_sigreturn)
        return;
    /* Each stop costs the shell a wait for a CPU, so it is followed no further than needed. */
    if (begins_trap(pid, call, arguments))
        trace->is_wanted = false;
    if (call == SYS_wait4 && !(arguments[2] & WNOHANG))
        trace->waiting_since = now_ns();

    bool ignores_trap = call == SYS_read && trace->read_state == READ_SIGNALLED;
    bool should_continue = trace->forbids_effects && has_effect(pid, call, arguments);
    trace->read_state = READ_NONE;
    /* The kernel does not make a call whose process was killed at this stop. */
    if ((ignores_trap || should_continue) && !shell_is_between_commands(pid))
        kill(pid, SIGKILL);
}

static void on_call_stop(struct shell_trace *trace)
{
    struct __ptrace_syscall_info info;
    if (ptrace(PTRACE_GET_SYSCALL_INFO, trace->shell->pid, sizeof info, &info) < 0)
        return; /* it has been killed meanwhile */
    if (!(info.arch & ARCH_64_BIT))
        return;
    if (info.op == PTRACE_SYSCALL_INFO_ENTRY) {
        on_call_entered(trace, info.entry.nr, info.entry.args);
        return;
    }
    trace->waiting_since = 0;
    if (trace->call == SYS_read && info.exit.rval == -ERESTARTSYS)
        trace->read_state = READ_INTERRUPTED;
}

void shell_trace_handle_stop(struct shell_trace *trace, int wait_status)
{
    int number = WSTOPSIG(wait_status);
    bool is_event = wait_status >> 16;
    long passed_on = is_event || number == SYSCALL_STOP ? 0 : number;
    if (trace->is_wanted && number == SYSCALL_STOP)
        on_call_stop(trace);
    else if (passed_on == ABANDON_SIGNAL && trace->read_state == READ_INTERRUPTED)
        trace->read_state = READ_SIGNALLED;
    trace->is_attached = trace->is_wanted;
    ptrace(trace->is_wanted ? PTRACE_SYSCALL : PTRACE_DETACH, trace->shell->pid, NULL, passed_on);
}

void shell_trace_start(struct shell_trace *trace, struct process *shell)
{
    bool is_attached = trace->is_attached ||
                       ptrace(PTRACE_SEIZE, shell->pid, NULL, (long)PTRACE_O_TRACESYSGOOD) == 0;
    *trace = (struct shell_trace){
        .shell = shell, .is_attached = is_attached, .is_wanted = is_attached, .call = UINT64_MAX};
    if (is_attached)
        ptrace(PTRACE_INTERRUPT, shell->pid, NULL, NULL);
}

void shell_trace_end(struct shell_trace *trace)
{
    if (trace->is_wanted && trace->shell->pid)
        ptrace(PTRACE_INTERRUPT, trace->shell->pid, NULL, NULL);
    trace->is_wanted = false;
    trace->waiting_since = 0;
}
