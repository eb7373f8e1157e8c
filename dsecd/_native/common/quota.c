/* Sets project quotas with quotactl_fd(2), which needs no path to the block device. */
#include "quota.h"

#include <fcntl.h>
#include <linux/dqblk_xfs.h>
#include <linux/fs.h>
#include <linux/quota.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include "scope.h"

#ifndef SYS_quotactl_fd
#define SYS_quotactl_fd 443
#endif

static int control(int fd, unsigned command, uint32_t project, void *data)
{
    TRY(syscall(SYS_quotactl_fd, fd, QCMD(command, PRJQUOTA), project, data));
    return 0;
}

static int set_limits(int fd, uint32_t project, uint64_t bytes, uint64_t entries)
{
    struct if_dqblk limits = {
        .dqb_bhardlimit = bytes / QIF_DQBLKSIZE,
        .dqb_ihardlimit = entries,
        .dqb_valid = QIF_LIMITS,
    };
    return control(fd, Q_SETQUOTA, project, &limits);
}

int quota_probe(const char *directory)
{
    scoped_fd fd = open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    TRY(fd);
    struct fs_quota_statv state = {.qs_version = FS_QSTATV_VERSION1};
    PASS(control(fd, Q_XGETQSTATV, 0, &state));
    return state.qs_flags & FS_QUOTA_PDQ_ENFD ? 0 : -ESRCH;
}

int quota_set(const char *directory, uint32_t project, uint64_t bytes, uint64_t entries)
{
    scoped_fd fd = open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    TRY(fd);
    struct fsxattr attributes;
    TRY(ioctl(fd, FS_IOC_FSGETXATTR, &attributes));
    attributes.fsx_projid = project;
    attributes.fsx_xflags |= FS_XFLAG_PROJINHERIT;
    TRY(ioctl(fd, FS_IOC_FSSETXATTR, &attributes));
    return set_limits(fd, project, bytes, entries);
}

int quota_clear(const char *directory, uint32_t first_project)
{
    scoped_fd fd = open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    TRY(fd);
    struct fsxattr attributes;
    TRY(ioctl(fd, FS_IOC_FSGETXATTR, &attributes));
    return attributes.fsx_projid < first_project ? 0 : set_limits(fd, attributes.fsx_projid, 0, 0);
}
