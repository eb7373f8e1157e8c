/* The actions on files. A PATH or NAME is relative to the descriptor AT before it. */
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/un.h>

#include "common/kernel.h"
#include "common/scope.h"
#include "plan.h"

/* open FD AT PATH FLAGS: Open a file as the descriptor FD. */
static int do_open(const union argument *a)
{
    return move_fd(a[0].fd, openat(a[1].fd, a[2].text, (int)a[3].number | O_CLOEXEC, 0));
}

/* mkdir AT PATH MODE: Make a directory. */
static int do_mkdir(const union argument *a)
{
    TRY(mkdirat(a[0].fd, a[1].text, (mode_t)a[2].number));
    return 0;
}

/* chown AT PATH ID: Make ID both the owner and the group. */
static int do_chown(const union argument *a)
{
    TRY(fchownat(a[0].fd, a[1].text, (uid_t)a[2].number, (gid_t)a[2].number, AT_SYMLINK_NOFOLLOW));
    return 0;
}

static int write_text(const union argument *a, int flags)
{
    scoped_fd fd = openat(a[0].fd, a[1].text, O_WRONLY | O_NOFOLLOW | O_CLOEXEC | flags, 0644);
    TRY(fd);
    return write_all(fd, a[2].text, strlen(a[2].text));
}

/* write AT PATH TEXT: Write to a file that exists, such as a control file. */
static int do_write(const union argument *a)
{
    return write_text(a, 0);
}

/* create AT PATH TEXT: Make a new file that holds TEXT. */
static int do_create(const union argument *a)
{
    return write_text(a, O_CREAT | O_EXCL);
}

/*
 * create-numbered AT PATH TEXT COUNT: Make a file of COUNT copies of TEXT, each with its index in
 * place of every "#".
 */
static int do_create_numbered(const union argument *a)
{
    scoped_fd fd = openat(a[0].fd, a[1].text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
    TRY(fd);
    for (uint64_t index = 0; index < a[3].number; index++) {
        char number[24];
        size_t digits = (size_t)snprintf(number, sizeof number, "%lu", index);
        const char *rest = a[2].text;
        for (const char *mark; (mark = strchr(rest, '#')); rest = mark + 1) {
            PASS(write_all(fd, rest, (size_t)(mark - rest)));
            PASS(write_all(fd, number, digits));
        }
        PASS(write_all(fd, rest, strlen(rest)));
    }
    return 0;
}

/* symlink AT PATH TARGET: Make a symbolic link. */
static int do_symlink(const union argument *a)
{
    TRY(symlinkat(a[2].text, a[0].fd, a[1].text));
    return 0;
}

/* device AT PATH MAJOR MINOR: Make a character device that anyone may use. */
static int do_device(const union argument *a)
{
    dev_t device = makedev((unsigned)a[2].number, (unsigned)a[3].number);
    TRY(mknodat(a[0].fd, a[1].text, S_IFCHR | 0666, device));
    return 0;
}

/* unlink PATH: Remove a file. */
static int do_unlink(const union argument *a)
{
    TRY(unlink(a[0].text));
    return 0;
}

/* listen FD PATH: Make a listening Unix socket. */
static int do_listen(const union argument *a)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (strlen(a[1].text) >= sizeof address.sun_path)
        return -ENAMETOOLONG;
    strcpy(address.sun_path, a[1].text);
    PASS(move_fd(a[0].fd, socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)));
    TRY(bind(a[0].fd, (struct sockaddr *)&address, sizeof address));
    TRY(listen(a[0].fd, 4));
    return 0;
}

/* chdir AT PATH: Change the working directory. */
static int do_chdir(const union argument *a)
{
    scoped_fd fd = openat(a[0].fd, a[1].text, O_PATH | O_DIRECTORY | O_CLOEXEC);
    TRY(fd);
    TRY(fchdir(fd));
    return 0;
}

static int make(int directory, const char *name, mode_t mode)
{
    TRY(S_ISDIR(mode) ? mkdirat(directory, name, mode & 07777) : mknodat(directory, name, mode, 0));
    return 0;
}

/*
 * The actions below work in an image, whose links may point anywhere.
 *
 * ensure AT NAME MODE: Make NAME a directory or a file, as MODE says, in place of anything else.
 */
static int do_ensure(const union argument *a)
{
    mode_t mode = (mode_t)a[2].number;
    struct stat found;
    if (fstatat(a[0].fd, a[1].text, &found, AT_SYMLINK_NOFOLLOW) == 0) {
        if ((found.st_mode & S_IFMT) == (mode & S_IFMT))
            return 0;
        TRY(unlinkat(a[0].fd, a[1].text, S_ISDIR(found.st_mode) ? AT_REMOVEDIR : 0));
    }
    return make(a[0].fd, a[1].text, mode);
}

/* default AT NAME MODE: Make NAME only if nothing has that name. */
static int do_default(const union argument *a)
{
    if (faccessat(a[0].fd, a[1].text, F_OK, AT_SYMLINK_NOFOLLOW | AT_EACCESS) == 0)
        return 0;
    return make(a[0].fd, a[1].text, (mode_t)a[2].number);
}

/* open-inside FD ROOT PATH: Open a directory. Links resolve within ROOT, and cross no mount. */
static int do_open_inside(const union argument *a)
{
    int fd, tries = 100; /* any rename or mount on the host can disturb a ".." walk */
    do
        fd = open_resolving(a[1].fd, a[2].text, O_PATH | O_DIRECTORY | O_CLOEXEC, 0,
                            RESOLVE_IN_ROOT | RESOLVE_NO_MAGICLINKS | RESOLVE_NO_XDEV);
    while (fd < 0 && errno == EAGAIN && --tries);
    return move_fd(a[0].fd, fd);
}

const struct action_type file_actions[] = {
    {"open", "sftn", do_open},
    {"mkdir", "ftn", do_mkdir},
    {"chown", "ftn", do_chown},
    {"write", "ftt", do_write},
    {"create", "ftt", do_create},
    {"create-numbered", "fttn", do_create_numbered},
    {"symlink", "ftt", do_symlink},
    {"device", "ftnn", do_device},
    {"unlink", "t", do_unlink},
    {"listen", "st", do_listen},
    {"chdir", "ft", do_chdir},
    {"ensure", "stn", do_ensure},
    {"default", "stn", do_default},
    {"open-inside", "sst", do_open_inside},
    {0},
};
