/* Confines the fork server's process, and runs the calls that are plain programs. */
#include "fork_server.h"

#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "common/kernel.h"
#include "common/keyed.h"
#include "common/scope.h"
#include "input.h"
#include "machine.h"

#define MAX_START_SIZE (128 << 10)

int fork_server_send_call(int server, const int descriptors[CALL_DESCRIPTORS])
{
    union rights rights = {.space = {0}};
    rights.header.cmsg_len = CMSG_LEN(sizeof(int) * CALL_DESCRIPTORS);
    rights.header.cmsg_level = SOL_SOCKET;
    rights.header.cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(&rights.header), descriptors, sizeof(int) * CALL_DESCRIPTORS);
    TRY(sendmsg(server, &MESSAGE_WITH(rights), MSG_NOSIGNAL));
    return 0;
}

/*
 * Set the stack's limit, unless `size` is 0. The next exec leaves that much space below the stack.
 */
static void allow_stack(uint64_t size)
{
    struct rlimit stack;
    if (size && getrlimit(RLIMIT_STACK, &stack) == 0) {
        stack.rlim_cur = size < stack.rlim_max ? size : stack.rlim_max;
        setrlimit(RLIMIT_STACK, &stack);
    }
}

/* In a forked call, wait for the program's arguments and execute it. */
static int run_program(int call_socket)
{
    static char start[MAX_START_SIZE];
    uint64_t stack_size;
    PASS(write_all(call_socket, "", 1));
    ssize_t size = read(call_socket, start, sizeof start);
    if (size <= (ssize_t)sizeof stack_size)
        return -EBADMSG;
    memcpy(&stack_size, start, sizeof stack_size);
    struct words argv = {.text = start + sizeof stack_size,
                         .size = (size_t)size - sizeof stack_size};
    PASS(words_split(&argv));
    allow_stack(stack_size);
    execvp(argv.list[0], argv.list);
    return write_all(call_socket, &errno, sizeof errno);
}

/*
 * Become the user, and keep only the capabilities that `setns` needs. They hold only over the
 * executor's jails, and the seccomp filter still bars mounting.
 */
static int give_up_privilege(const struct identity *identity)
{
    const unsigned long kept[] = {CAP_SYS_ADMIN, CAP_SYS_CHROOT};
    uint64_t mask = 1 << kept[0] | 1 << kept[1];
    TRY(prctl(PR_SET_KEEPCAPS, 1));
    TRY(syscall(SYS_setgroups, identity->group_count, identity->groups));
    TRY(syscall(SYS_setresgid, identity->gid, identity->gid, identity->gid));
    TRY(syscall(SYS_setresuid, identity->uid, identity->uid, identity->uid));
    TRY(set_capabilities(mask, mask, mask));
    for (size_t i = 0; i < COUNT(kept); i++)
        TRY(prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, kept[i], 0, 0));
    TRY(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)); /* no exec gives one back, even to root */
    return 0;
}

static int become_fork_server(const struct fork_server_setup *setup)
{
    for (size_t i = 0; i < setup->join_count; i++)
        PASS(write_all(setup->joins[i], "0", 1));
    TRY(keyed_call(SYS_unshare, CLONE_NEWCGROUP));
    PASS(machine_confine(setup->descriptors[SERVER_CHANNEL]));
    for (int fd = 0; fd <= SERVER_CHANNEL; fd++)
        TRY(dup2(setup->descriptors[fd], fd));
    TRY(dup2(setup->library, FORKS_LIBRARY));
    TRY(close_from_to(setup->argv[0] ? FORKS_LIBRARY + 1 : FORKS_LIBRARY, ~0U));
    PASS(give_up_privilege(&setup->identity));
    environ = setup->environment;
    if (!setup->argv[0])
        return run_program(fork_calls());
    allow_stack(setup->stack_size);
    execvp(setup->argv[0], setup->argv);
    struct fork_report report = {.exec_error = (uint32_t)errno};
    return write_all(SERVER_CHANNEL, &report, sizeof report);
}

int fork_server_start(const struct fork_server_setup *setup)
{
    /*
     * Use up pid 2. Each call is process 2 of its jail, and libraries notice a fork by a change of
     * pid, so the server must have another.
     */
    pid_t second = fork();
    if (second == 0)
        _exit(0);
    TRY(waitpid(second, NULL, 0));

    struct clone_arguments arguments = {
        .flags = CLONE_INTO_CGROUP,
        .exit_signal = SIGCHLD,
        .cgroup = (uint64_t)setup->cgroup,
    };
    oom_score_raise(&setup->oom_score); /* each call inherits it from the server */
    long pid = keyed_call(SYS_clone3, &arguments, sizeof arguments);
    if (pid == 0)
        _exit(-become_fork_server(setup));
    oom_score_restore(&setup->oom_score);
    TRY(pid);
    return 0;
}
