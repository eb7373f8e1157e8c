/*
 * aether is PID 1 of a sandbox. It starts commands, keeps their output and results, and does all
 * file access. Standard input is its first connection to the daemon. These arguments name
 * descriptors:
 *
 *   listen=N    the socket where later connections arrive
 *   refusals=N  the listener of the seccomp filter
 *   disk=N      a file on the node's disk; see disk.h
 *   commands=N  the v2 cgroup that holds the commands' cgroups
 *   memory=N    the sandbox's v1 memory cgroup
 *   tasks=N     that cgroup's `tasks` file
 *   join=N      another v1 `tasks` file, which each command joins
 *   score=N     aether's own oom_score_adj
 *   meminfo=N   the file that is mounted on /proc/meminfo
 *
 * tied=N is an `enum tie`, and sharing=N an `enum sharing`. loop.h explains slowness=N, clock.h
 * guest=1, and machine.h cpus=N and memory-mb=N.
 *
 * aether's exit code is the errno that stopped it.
 */
#include <fcntl.h>
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#include "cgroup.h"
#include "channel.h"
#include "child.h"
#include "clock.h"
#include "common/kernel.h"
#include "common/scope.h"
#include "disk.h"
#include "disk_hold.h"
#include "loop.h"
#include "machine.h"
#include "notifications.h"
#include "pipe_guard.h"
#include "process.h"
#include "requests.h"
#include "terminal.h"
#include "worker.h"

#ifdef __SANITIZE_ADDRESS__
#define LAST_SILENCED_FD STDOUT_FILENO /* the sanitiser's reports go to the daemon's log */

/*
 * Keep the sanitiser from installing signal handlers. The kernel drops a signal that a sandbox
 * sends to its PID 1 only if there is no handler for it.
 */
const char *__asan_default_options(void);
const char *__asan_default_options(void)
{
    return "handle_segv=0:handle_sigbus=0:handle_sigfpe=0:detect_leaks=0";
}
#else
#define LAST_SILENCED_FD STDERR_FILENO
#endif

/* If `argument` starts with `prefix`, store the number that follows and return true. */
static bool named(const char *argument, const char *prefix, int *fd)
{
    if (strncmp(argument, prefix, strlen(prefix)))
        return false;
    *fd = atoi(argument + strlen(prefix));
    return true;
}

static int silence_stdio(void)
{
    scoped_fd null = open("/dev/null", O_RDWR | O_CLOEXEC);
    TRY(null);
    for (int fd = 0; fd <= LAST_SILENCED_FD; fd++)
        TRY(dup2(null, fd));
    return 0;
}

static int start(char **arguments)
{
    int listener = -1, seccomp = -1, disk = -1, tied = 0, sharing = 0, join;
    struct cgroup_setup cgroups = {.commands = -1, .memory = -1, .memory_tasks = -1};
    struct machine_setup machine = {.meminfo = -1};
    for (; *arguments; arguments++) {
        if (named(*arguments, "join=", &join) && cgroups.join_count < MAX_JOINS)
            cgroups.joins[cgroups.join_count++] = join;
        else if (!named(*arguments, "listen=", &listener) && !named(*arguments, "tied=", &tied) &&
                 !named(*arguments, "refusals=", &seccomp) &&
                 !named(*arguments, "disk=", &disk) &&
                 !named(*arguments, "commands=", &cgroups.commands) &&
                 !named(*arguments, "tasks=", &cgroups.memory_tasks) &&
                 !named(*arguments, "memory=", &cgroups.memory) &&
                 !named(*arguments, "score=", &child_oom_score.file) &&
                 !named(*arguments, "cpus=", &machine.cpus) &&
                 !named(*arguments, "memory-mb=", &machine.memory_mb) &&
                 !named(*arguments, "meminfo=", &machine.meminfo) &&
                 !named(*arguments, "slowness=", &slowness) &&
                 !named(*arguments, "guest=", &clock_is_in_guest) &&
                 !named(*arguments, "sharing=", &sharing))
            return -EINVAL;
    }
    child_sharing = (enum sharing)sharing;

    TRY(prctl(PR_SET_NAME, "aether"));
    TRY(prctl(PR_SET_CHILD_SUBREAPER, 1)); /* in a full VM, aether is not PID 1 */
    /* Emptying the inheritable set empties the ambient one, so commands inherit nothing. */
    TRY(set_capabilities(permitted_capabilities(), permitted_capabilities(), 0));
    /* Commands would inherit any signal that is ignored. */
    for (int number = 1; number < NSIG; number++)
        set_disposition(number, SIG_DFL);
    /*
     * The kernel drops signals that PID 1 gets from inside only while none of its threads blocks
     * them, and starting a thread blocks them for a moment. So all signals stay blocked, and the
     * one that cannot be blocked is ignored.
     */
    sigset_t all;
    sigfillset(&all);
    TRY(sigprocmask(SIG_SETMASK, &all, NULL));
    set_disposition(UNBLOCKABLE_SIGNAL, SIG_IGN);
    /*
     * aether's pipes and cgroups are to belong to the sandbox's root, who may then chown
     * /dev/stdout.
     */
    setfsgid(0);
    setfsuid(0);
    TRY(prctl(PR_SET_DUMPABLE, 0));
    umask(022);
    mallopt(M_MMAP_THRESHOLD, 128 << 10); /* a fixed threshold gives large buffers back */
    mallopt(M_ARENA_MAX, 1);

    /*
     * This copy occupies descriptor 3. Children overwrite that number, so none of the descriptors
     * that they need may have it.
     */
    int connection = fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0);
    TRY(connection);
    PASS(silence_stdio());
    PASS(oom_score_init(&child_oom_score));
    PASS(loop_init());
    PASS(cgroup_init(&cgroups));
    PASS(process_init());
    PASS(terminal_init());
    PASS(worker_init());
    disk_init(disk);
    pipe_guard_init(cgroups.commands);
    PASS(machine_init(&machine, &cgroups));
    PASS(notifications_init(seccomp));
    return channel_init(connection, listener, (enum tie)tied);
}

int main(int count, char **arguments)
{
    int status = count > 0 ? start(arguments + 1) : -EINVAL;
    if (status < 0)
        return -status;
    for (;;) {
        disk_hold_follow_daemon();
        if (!channel_is_connected())
            request_go_on_without_daemon();
        channel_flush();
        loop_run_once();
    }
}
