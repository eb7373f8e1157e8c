/*
 * Sets up a command's process and executes its program.
 *
 * aether may have other threads when it forks, so the child neither allocates nor takes a lock.
 */
#include "child.h"

#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/personality.h>
#include <sys/uio.h>

#include "common/kernel.h"
#include "common/keyed.h"
#include "common/scope.h"
#include "identity.h"

#define REPORT_FD 3
#define CANNOT_RUN 126
#define NOT_FOUND 127
#define SET_MEMORY_MERGE 67

enum sharing child_sharing;
struct oom_score child_oom_score = {.file = -1};

struct child child_take(struct fields *fields, uint32_t flags)
{
    struct child child = {.shell = flags & OP_SHELL, .terminal = flags & OP_TERMINAL};
    child.user = take_text(fields);
    child.cwd = take_text(fields);
    child.argv = take_texts(fields);
    child.environment = take_texts(fields);
    fields->bad |= !child.shell && !child.argv[1];
    return child;
}

void child_free(struct child *child)
{
    free(child->argv);
    free(child->environment);
}

static _Noreturn void fail(int report, enum failure failure, int error)
{
    write_all(report, &(struct child_failure){failure, error}, sizeof(struct child_failure));
    _exit(CANNOT_RUN);
}

/*
 * Fail as a shell would, with a message and an exit code. This is for failures that the sandbox can
 * bring about by itself.
 */
static _Noreturn void fail_like_shell(const char *what, const char *name, int error, int code)
{
    const char *words[] = {"dsec: ", what, name, ": ", strerror(error), "\n"};
    struct iovec parts[COUNT(words)];
    for (size_t i = 0; i < COUNT(words); i++)
        parts[i] = (struct iovec){(char *)(uintptr_t)words[i], strlen(words[i])};
    ssize_t ignored = writev(STDERR_FILENO, parts, COUNT(parts));
    (void)ignored;
    write_all(REPORT_FD, &(struct child_failure){FAILURE_NONE, error},
              sizeof(struct child_failure));
    _exit(code);
}

static const char *variable(const char **environment, const char *prefix)
{
    for (; *environment; environment++)
        if (!strncmp(*environment, prefix, strlen(prefix)))
            return *environment + strlen(prefix);
    return NULL;
}

static int execute(const char *path, const char **argv, const char **environment)
{
    syscall(SYS_execve, path, argv, environment);
    return errno;
}

/*
 * Execute the program `name` from the first of the colon-separated `directories` that has it. If
 * none can be run, return the errno that best says why.
 */
static int search(const char *name, const char *directories, const char **argv,
                  const char **environment)
{
    int best = ENOENT;
    size_t name_size = strlen(name) + 1;
    for (const char *directory = directories, *end; directory; directory = *end ? end + 1 : NULL) {
        end = strchrnul(directory, ':');
        char path[PATH_MAX];
        size_t length = (size_t)(end - directory);
        if (length + 1 + name_size > sizeof path)
            continue;
        memcpy(path, directory, length);
        if (length)
            path[length++] = '/';
        memcpy(path + length, name, name_size);
        int error = execute(path, argv, environment);
        if (error == EACCES)
            best = error;
        else if (error != ENOENT && error != ENOTDIR)
            return error;
    }
    return best;
}

static _Noreturn void run_shell(const char **argv, const char *path, const char **environment)
{
    const char *shells[] = {"bash", "sh"};
    int error = ENOENT;
    for (size_t i = 0; i < COUNT(shells) && error == ENOENT; i++) {
        argv[0] = shells[i];
        error = search(argv[0], "/bin:/usr/bin:/usr/local/bin", argv, environment);
        if (error == ENOENT)
            error = search(argv[0], path, argv, environment);
    }
    fail_like_shell("cannot run ", error == ENOENT ? "bash or sh" : argv[0], error,
             error == ENOENT ? NOT_FOUND : CANNOT_RUN);
}

static int arrange_descriptors(const struct child *child)
{
    for (int fd = 0; fd < 3; fd++)
        TRY(dup2(child->stdio[fd], fd));
    TRY(dup3(child->report, REPORT_FD, O_CLOEXEC));
    TRY(close_from_to(REPORT_FD + 1, ~0U));
    return 0;
}

static int share_memory(void)
{
    if (child_sharing >= SHARING_KSM)
        TRY(keyed_call(SYS_prctl, SET_MEMORY_MERGE, 1));
    if (child_sharing >= SHARING_KSM_AT_FIXED_ADDRESSES)
        TRY(personality(ADDR_NO_RANDOMIZE));
    return 0;
}

/*
 * Change to the working directory. The daemon makes every path absolute, except one that starts at
 * the user's home, with "~".
 */
static int enter_directory(const char *path, const char *home)
{
    if (path[0] != '~')
        return chdir(path);
    const char *below = path + 1 + strspn(path + 1, "/");
    return chdir(home) < 0 ? -1 : chdir(*below ? below : ".");
}

static _Noreturn void run(const struct child *child)
{
    /* The limits come first, so that all that follows is the sandbox's cost. */
    int status = cgroup_enter(child->cgroup);
    if (status == 0)
        status = share_memory();
    /*
     * No descriptor of aether's may be open when a path is resolved: /proc/self/fd leads to them.
     */
    if (status == 0)
        status = arrange_descriptors(child);
    if (status < 0)
        fail(child->report, FAILURE_PLATFORM, -status);

    struct identity identity;
    if (identity_find(&identity, child->user) < 0)
        fail(REPORT_FD, FAILURE_USER, ENOENT);
    setsid();
    if (child->terminal && (fchown(0, identity.uid, (gid_t)-1) < 0 || ioctl(0, TIOCSCTTY, 0) < 0))
        fail_like_shell("cannot use ", "the terminal", errno, CANNOT_RUN);
    if ((status = identity_assume(&identity)) < 0)
        fail(REPORT_FD, FAILURE_PLATFORM, -status);

    set_disposition(UNBLOCKABLE_SIGNAL, SIG_DFL);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);

    if (enter_directory(child->cwd, identity.home) < 0)
        fail_like_shell("cannot enter ", child->cwd, errno, CANNOT_RUN);

    char home[sizeof "HOME=" + sizeof identity.home];
    const char **environment = child->environment + 1;
    if (!variable(environment, "HOME=")) {
        strcpy(stpcpy(home, "HOME="), identity.home);
        *--environment = home;
    }
    const char *path = variable(environment, "PATH=");
    if (!path)
        path = "/usr/bin:/bin";
    if (child->shell)
        run_shell(child->argv, path, environment);

    const char **argv = child->argv + 1;
    int error = !*argv[0]               ? ENOENT
                : strchr(argv[0], '/') ? execute(argv[0], argv, environment)
                                       : search(argv[0], path, argv, environment);
    fail_like_shell("cannot run ", argv[0], error, error == ENOENT ? NOT_FOUND : CANNOT_RUN);
}

pid_t child_start(const struct child *child, struct cgroup *cgroup)
{
    oom_score_raise(&child_oom_score);
    pid_t pid = cgroup_fork(cgroup);
    if (pid == 0)
        run(child);
    oom_score_restore(&child_oom_score);
    return pid;
}
