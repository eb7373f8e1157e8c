/* The actions that set a process's ids, limits and privileges, and `exec`, which ends a plan. */
#include <fcntl.h>
#include <grp.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <linux/securebits.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "common/kernel.h"
#include "common/keyed.h"
#include "common/scope.h"
#include "plan.h"

uint64_t filter_key;

/* keep FD FROM: Copy a descriptor that came with this plan to a number that outlasts the plan. */
static int do_keep(const union argument *a)
{
    return move_fd(a[0].fd, dup(a[1].fd));
}

/* become ID: Take ID as the user and the only group, and keep all capabilities. */
static int do_become(const union argument *a)
{
    uid_t id = (uid_t)a[0].number;
    TRY(prctl(PR_SET_SECUREBITS, SECBIT_NO_SETUID_FIXUP));
    TRY(setgroups(0, NULL));
    TRY(setresgid(id, id, id));
    TRY(setresuid(id, id, id));
    return 0;
}

/* file-owner ID: Make ID the owner of the files that are created from here on. */
static int do_file_owner(const union argument *a)
{
    uid_t id = (uid_t)a[0].number;
    setfsgid(id);
    setfsuid(id);
    return (uid_t)setfsuid((uid_t)-1) == id && (gid_t)setfsgid((gid_t)-1) == id ? 0 : -EPERM;
}

/* rlimit RESOURCE SOFT HARD: Set a resource limit. */
static int do_rlimit(const union argument *a)
{
    TRY(setrlimit((int)a[0].number, &(struct rlimit){a[1].number, a[2].number}));
    return 0;
}

/* setsid: Start a new session and process group. */
static int do_setsid(const union argument *a)
{
    (void)a;
    TRY(setsid());
    return 0;
}

/*
 * capabilities KEPT BOUND: Let the next program hold KEPT, through the ambient set. The programs
 * that it starts hold at most BOUND.
 */
static int do_capabilities(const union argument *a)
{
    uint64_t kept = a[0].number, bound = a[1].number, held = permitted_capabilities();
    TRY(set_capabilities(held, held, kept));
    for (unsigned long capability = 0; capability < 64; capability++) {
        if (kept >> capability & 1)
            TRY(prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, capability, 0, 0));
        if (!(bound >> capability & 1) && prctl(PR_CAPBSET_DROP, capability) < 0)
            return errno == EINVAL ? 0 : -errno; /* past the kernel's last capability */
    }
    return 0;
}

/*
 * Install the seccomp filters in a file, which holds the key and then each BPF program after its
 * size. Return what the last seccomp(2) returned, which is the listener if `flags` ask for one.
 */
static int install_filters(int fd, unsigned flags)
{
    static struct sock_filter instructions[BPF_MAXINSNS];
    TRY(pread(fd, &filter_key, sizeof filter_key, 0));
    long result = -EINVAL;
    uint64_t size;
    for (off_t at = sizeof filter_key; pread(fd, &size, sizeof size, at) != 0; at += (off_t)size) {
        at += (off_t)sizeof size;
        if (size > sizeof instructions || pread(fd, instructions, size, at) != (ssize_t)size)
            return -EINVAL;
        struct sock_fprog program = {(unsigned short)(size / sizeof *instructions), instructions};
        TRY(result = keyed_call(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &program));
    }
    return (int)result;
}

/* seccomp FILTERS: Install the filters in that file. */
static int do_seccomp(const union argument *a)
{
    return install_filters(a[0].fd, 0);
}

/* watch-calls FD FILTER: Install a filter whose user notifications go to whoever holds FD. */
static int do_watch_calls(const union argument *a)
{
    int fd = install_filters(a[1].fd, SECCOMP_FILTER_FLAG_NEW_LISTENER);
    PASS(fd);
    return move_fd(a[0].fd, fd);
}

/* inherit FD: Leave the descriptor open across exec. */
static int do_inherit(const union argument *a)
{
    TRY(fcntl(a[0].fd, F_SETFD, 0));
    return 0;
}

/* exec FD WORDS: Execute that file with no environment. Spaces separate the arguments. */
static int do_exec(const union argument *a)
{
    char line[256], *words[32] = {0}, *environment[] = {NULL}, *rest = line;
    if (strlen(a[1].text) >= sizeof line)
        return -E2BIG;
    strcpy(line, a[1].text);
    for (size_t i = 0; rest; i++) {
        if (i == COUNT(words) - 1)
            return -E2BIG;
        words[i] = strsep(&rest, " ");
    }
    TRY(dup2(REPORT_FD, STDIN_FILENO)); /* in place of the socket that takes plans */
    TRY(syscall(SYS_execveat, a[0].fd, "", words, environment, AT_EMPTY_PATH));
    return 0;
}

const struct action_type process_actions[] = {
    {"keep", "ss", do_keep},
    {"become", "n", do_become},
    {"file-owner", "n", do_file_owner},
    {"rlimit", "nnn", do_rlimit},
    {"setsid", "", do_setsid},
    {"capabilities", "nn", do_capabilities},
    {"seccomp", "s", do_seccomp},
    {"watch-calls", "ss", do_watch_calls},
    {"inherit", "s", do_inherit},
    {"exec", "st", do_exec},
    {0},
};
