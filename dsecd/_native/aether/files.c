/*
 * Reads and writes single files, in a worker's thread.
 *
 * New content goes to a temporary file, which is then renamed over the old one. Where a new file
 * cannot stand in for the old, as with a mount point or a file with several hard links, the
 * finished content is copied into the old file instead.
 */
#include "files.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include "common/scope.h"
#include "paths.h"

/* Copy until the source ends or `max_size` bytes have passed. */
static int copy(struct job *job, int from, int to, uint64_t max_size, uint64_t *copied)
{
    char buffer[128 << 10];
    *copied = 0;
    while (*copied < max_size && !job->cancelled) {
        ssize_t size = read(from, buffer, MIN(sizeof buffer, max_size - *copied));
        if (size < 0 && errno == EINTR)
            continue;
        TRY(size);
        if (size == 0)
            break;
        PASS(write_all(to, buffer, (size_t)size));
        *copied += (uint64_t)size;
    }
    return job->cancelled ? -ECANCELED : 0;
}

static int copy_all(struct job *job, int from, int to)
{
    uint64_t copied;
    return copy(job, from, to, UINT64_MAX, &copied);
}

int file_open_plain(struct job *job, int directory, const char *path, int flags, struct stat *file)
{
    scoped_fd fd = path_open(directory, path, flags, 0);
    if (fd != -ENXIO) {
        PASS(fd);
        TRY(fstat(fd, file));
        if (S_ISREG(file->st_mode))
            return take_fd(&fd);
        if (S_ISDIR(file->st_mode))
            return -EISDIR;
    }
    job->special_file = true;
    return -EINVAL;
}

int file_read(struct job *job)
{
    struct stat file;
    scoped_fd fd = file_open_plain(job, AT_FDCWD, job->path, O_RDONLY, &file);
    PASS(fd);
    uint64_t size = (uint64_t)file.st_size, limit = MIN(job->argument, INT64_MAX), copied;
    if (size > limit)
        return -EFBIG;
    /* A growing file is read as far as it reached when opened. Files in /proc claim to be empty. */
    PASS(copy(job, fd, job->output, size ? size : limit + 1, &copied));
    return copied > limit ? -EFBIG : 0;
}

int file_set_metadata(int fd, const struct content *content)
{
    if (content->owner) /* this clears the set-uid bit, so it comes first */
        TRY(fchown(fd, content->owner[0], content->owner[1]));
    if (content->mode != MODE_DEFAULT)
        TRY(fchmod(fd, (mode_t)content->mode));
    if (content->times)
        TRY(futimens(fd, content->times));
    return 0;
}

/*
 * Copy the temporary file into a file that cannot be replaced. The space is allocated first, so
 * that little can still fail.
 */
static int overwrite(int temp, int to, const struct content *content)
{
    if ((fcntl(to, F_GETFL) & O_ACCMODE) == O_RDONLY)
        return -ETXTBSY;
    off_t size = lseek(temp, 0, SEEK_END);
    TRY(lseek(temp, 0, SEEK_SET));
    if (fallocate(to, FALLOC_FL_KEEP_SIZE, 0, size) < 0 && (errno == ENOSPC || errno == EDQUOT))
        return -errno;
    PASS(copy_all(&(struct job){0}, temp, to)); /* it is too late to cancel */
    TRY(ftruncate(to, size));
    int status = file_set_metadata(to, content);
    return status == -EPERM && content->times ? 0 : status; /* in a tree, another user's file */
}

/*
 * Copy the extended attributes, as far as the user may. Any write drops a file's capabilities, so
 * those are left behind.
 */
static void copy_attributes(int from, int to)
{
    char names[4096], value[64 << 10];
    ssize_t length = flistxattr(from, names, sizeof names);
    for (const char *name = names; name < names + MAX(length, 0); name += strlen(name) + 1) {
        ssize_t size = fgetxattr(from, name, value, sizeof value);
        if (size >= 0 && strcmp(name, "security.capability"))
            fsetxattr(to, name, value, (size_t)size, 0);
    }
}

/*
 * Rename the temporary file to `name`, with the old file's owner, mode and attributes. Return 1 if
 * a new file cannot stand in for the old.
 */
static int replace(int directory, const char *name, int temp, const char *temp_name, int old,
                   const struct stat *old_file, const struct content *content)
{
    if (old >= 0) {
        bool is_running = (fcntl(old, F_GETFL) & O_ACCMODE) == O_RDONLY;
        if ((old_file->st_nlink != 1 && !is_running) ||
            fchown(temp, old_file->st_uid, old_file->st_gid) < 0)
            return 1;
        copy_attributes(old, temp);
        TRY(fchmod(temp, old_file->st_mode & 07777));
    }
    PASS(file_set_metadata(temp, content));
    if (renameat(directory, temp_name, directory, name) == 0)
        return 0;
    return old < 0 ? -errno : 1; /* the old one may be a mount point */
}

int file_temp_name(char name[TEMP_NAME_SIZE])
{
    unsigned long long random;
    TRY(getrandom(&random, sizeof random, 0));
    snprintf(name, TEMP_NAME_SIZE, ".dsec-%016llx", random);
    return 0;
}

/* Store a file that is writable in a directory that is not, by way of a temporary file in /tmp. */
static int store_through_tmp(struct job *job, const char *temp_name, int old,
                             struct content *content)
{
    scoped_fd directory = path_open(AT_FDCWD, "/tmp", O_PATH | O_DIRECTORY, 0);
    PASS(directory);
    scoped_fd temp = path_open(directory, temp_name, O_RDWR | O_CREAT | O_EXCL, 0600);
    PASS(temp);
    unlinkat(directory, temp_name, 0);
    PASS(content->write(job, content, temp));
    return overwrite(temp, old, content);
}

int file_store(struct job *job, int directory, const char *name, struct content *content)
{
    struct stat old_file = {0};
    scoped_fd old = file_open_plain(job, directory, name, O_WRONLY | O_NOFOLLOW, &old_file);
    /* A running program cannot be opened for writing, but it can be replaced. */
    if (old == -ETXTBSY)
        old = file_open_plain(job, directory, name, O_RDONLY | O_NOFOLLOW, &old_file);
    if (content->replaces_anything && (old == -ELOOP || old == -EACCES || job->special_file))
        job->special_file = false;
    else if (old != -ENOENT)
        PASS(old);

    char temp_name[TEMP_NAME_SIZE];
    PASS(file_temp_name(temp_name));
    mode_t mode = old < 0 && content->mode == MODE_DEFAULT ? 0666 : 0600;
    scoped_fd temp = path_open(directory, temp_name, O_RDWR | O_CREAT | O_EXCL, mode);
    if (old >= 0 && (temp == -EACCES || temp == -EROFS || temp == -ENOENT))
        return store_through_tmp(job, temp_name, old, content);
    PASS(temp);

    int status = content->write(job, content, temp);
    if (status == 0)
        status = replace(directory, name, temp, temp_name, old, &old_file, content);
    if (status != 0)
        unlinkat(directory, temp_name, 0);
    return status == 1 ? overwrite(temp, old, content) : status;
}

static int write_input(struct job *job, struct content *content, int to)
{
    (void)content;
    return copy_all(job, job->input, to);
}

int file_write(struct job *job)
{
    char name[NAME_MAX + 1];
    scoped_fd directory = path_locate(job->path, name);
    PASS(directory);
    return file_store(job, directory, name, &(struct content){write_input, .mode = job->argument});
}
