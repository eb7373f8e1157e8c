/* Reads and sets a file's inode flags in a proxy process. See ioctl_iflags(2). */
#include "file_flags.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "common/keyed.h"
#include "common/protocol.h"
#include "common/scope.h"
#include "events.h"
#include "identity.h"
#include "syscall_proxy.h"

/*
 * The flags that a sandbox may change. The last two need a capability on the host, so the kernel
 * refuses them, as it does under Docker.
 */
#define SETTABLE                                                                                   \
    (FS_SECRM_FL | FS_UNRM_FL | FS_COMPR_FL | FS_NODUMP_FL | FS_NOATIME_FL | FS_NOCOMP_FL |        \
     FS_NOTAIL_FL | FS_TOPDIR_FL | FS_NOCOW_FL | FS_IMMUTABLE_FL | FS_APPEND_FL)
#define UNSUPPORTED (FS_SYNC_FL | FS_DIRSYNC_FL | FS_JOURNAL_DATA_FL | FS_CASEFOLD_FL | FS_DAX_FL)

/*
 * Reopen the file that the caller's ioctl names. Opening a FIFO or a device could block or have
 * effects, so the file's type is checked first.
 */
static int open_callers_file(const struct call *call)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", call->thread, (int)call->arguments[0]);
    scoped_fd found = open(path, O_PATH | O_CLOEXEC);
    struct stat file;
    struct statfs system;
    if (found < 0 || fstat(found, &file) < 0 || fstatfs(found, &system) < 0)
        return -EBADF;
    bool has_flags = system.f_type == OVERLAYFS_SUPER_MAGIC || system.f_type == TMPFS_MAGIC;
    if (!has_flags || !(S_ISREG(file.st_mode) || S_ISDIR(file.st_mode)))
        return -ENOTTY;
    snprintf(path, sizeof path, "/proc/thread-self/fd/%d", found);
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    TRY(fd);
    return fd;
}

/*
 * Read a file's flags. A file that is still in the image's layer has none, and that file system
 * does not know the ioctl.
 */
static int read_flags(int file, int *flags)
{
    *flags = 0;
    if (keyed_call(SYS_ioctl, file, FS_IOC_GETFLAGS, flags) < 0 && errno != ENOTTY &&
        errno != EOPNOTSUPP)
        return -errno;
    return 0;
}

static int get_flags(const struct call *call, int flags)
{
    scoped_fd file = open_callers_file(call);
    PASS(file);
    PASS(read_flags(file, &flags));
    return call_write(call, call->arguments[2], &flags, sizeof flags);
}

static int set_flags(const struct call *call, int wanted)
{
    scoped_fd file = open_callers_file(call);
    PASS(file);
    uid_t user = call_user(call);
    if (user == NO_ID)
        return -ESRCH;
    PASS(identity_assume_for_files(&(struct identity){.uid = user}));
    /*
     * Touching the file copies it up, which may give it flags of the host's file system that must
     * stay.
     */
    struct stat found;
    TRY(fstat(file, &found));
    TRY(futimens(file, (struct timespec[]){found.st_atim, {.tv_nsec = UTIME_OMIT}}));
    int flags;
    PASS(read_flags(file, &flags));
    flags = (flags & ~SETTABLE) | (wanted & SETTABLE);
    TRY(keyed_call(SYS_ioctl, file, FS_IOC_SETFLAGS, &flags));
    return 0;
}

void file_flags_request(const struct call *call)
{
    int wanted;
    if ((uint16_t)call->arguments[1] == (uint16_t)FS_IOC_GETFLAGS) {
        syscall_proxy_start(call, get_flags, 0);
    } else if (call_read(call, call->arguments[2], &wanted, sizeof wanted) < 0) {
        call_return(call, -EFAULT);
    } else if (wanted & UNSUPPORTED) {
        events_add(EVENT_FILE_FLAG);
        call_return(call, -EOPNOTSUPP);
    } else {
        syscall_proxy_start(call, set_flags, wanted);
    }
}
