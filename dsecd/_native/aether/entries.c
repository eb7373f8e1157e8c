/* Implements the stat, list and remove file calls. They run in a worker's thread. */
#include "entries.h"

#include <sys/param.h>

#include "common/directory.h"
#include "common/remove_tree.h"
#include "paths.h"

#define LAST_SECOND (INT64_MAX / 1000000000 - 1)

FILE *entry_stream(int *fd, const char *mode)
{
    FILE *stream = fdopen(take_fd(fd), mode);
    if (!stream)
        _exit(ENOMEM);
    return stream;
}

int entry_put(FILE *to, const char *name, const struct stat *file, int directory, const char *link)
{
    char target[PATH_MAX];
    ssize_t size = S_ISLNK(file->st_mode) ? readlinkat(directory, link, target, sizeof target) : 0;
    struct entry entry = {
        .mode = file->st_mode,
        .uid = file->st_uid,
        .gid = file->st_gid,
        .name_size = (uint16_t)strlen(name),
        .target_size = (uint16_t)MAX(size, 0),
        .size = (uint64_t)file->st_size,
        .modified_ns = MIN(MAX(file->st_mtime, -LAST_SECOND), LAST_SECOND) * 1000000000 +
                       file->st_mtim.tv_nsec,
    };
    fwrite(&entry, sizeof entry, 1, to);
    fputs(name, to);
    fwrite(target, 1, entry.target_size, to);
    return ferror(to) ? -ECANCELED : 0;
}

int entry_open(const struct job *job, struct stat *file)
{
    scoped_fd fd = path_open(AT_FDCWD, job->path, O_PATH | (job->follow ? 0 : O_NOFOLLOW), 0);
    PASS(fd);
    TRY(fstat(fd, file));
    return take_fd(&fd);
}

int entry_stat(struct job *job)
{
    struct stat file;
    scoped_fd fd = entry_open(job, &file);
    PASS(fd);
    scoped_file to = entry_stream(&job->output, "w");
    return entry_put(to, "", &file, fd, "");
}

int entry_list(struct job *job)
{
    scoped_fd fd = path_open(AT_FDCWD, job->path, O_PATH | O_DIRECTORY, 0);
    PASS(fd);
    scoped_directory directory = open_listing(fd, ".");
    if (!directory)
        return -errno;
    scoped_file to = entry_stream(&job->output, "w");
    uint64_t count = 0;
    for (struct dirent *entry; (errno = 0, entry = readdir(directory));) {
        struct stat file;
        if (is_dot(entry->d_name))
            continue;
        if (++count > job->max_entries)
            return -E2BIG;
        if (fstatat(fd, entry->d_name, &file, AT_SYMLINK_NOFOLLOW) == 0)
            PASS(entry_put(to, entry->d_name, &file, fd, entry->d_name));
        else if (errno != ENOENT)
            return -errno;
    }
    return -errno;
}

int entry_remove(struct job *job)
{
    char name[NAME_MAX + 1];
    scoped_fd directory = path_parent(job->path, name, false);
    PASS(directory == -EISDIR ? -EINVAL : directory); /* "/", "." or ".." */
    struct stat file;
    TRY(fstatat(directory, name, &file, AT_SYMLINK_NOFOLLOW));
    if (S_ISDIR(file.st_mode) && job->argument)
        return remove_tree_at(directory, name, &job->cancelled);
    TRY(unlinkat(directory, name, S_ISDIR(file.st_mode) ? AT_REMOVEDIR : 0));
    return 0;
}
