/* Reads the change times of a directory's entries, several times faster than Python would. */
#include "directory_state.h"

#include <linux/magic.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "directory.h"

static void put_name(FILE *output, const char *name)
{
    fwrite_unlocked(name, strlen(name) + 1, 1, output);
}

static int describe_entries(int fd, size_t most, struct directory_state *state, FILE *description,
                            FILE *subdirectories)
{
    scoped_fd copy = openat(fd, ".", O_RDONLY | O_DIRECTORY | O_NOATIME | O_CLOEXEC);
    TRY(copy);
    scoped_directory directory = fdopendir(copy);
    if (!directory)
        return -errno;
    take_fd(&copy);
    for (;;) {
        errno = 0;
        struct dirent *entry = readdir(directory);
        if (!entry)
            return -errno;
        if (!strcmp(entry->d_name, ".."))
            continue;
        struct stat file;
        TRY(fstatat(fd, entry->d_name, &file, AT_SYMLINK_NOFOLLOW));
        int64_t facts[] = {(int64_t)file.st_ino, file.st_ctim.tv_sec, file.st_ctim.tv_nsec};
        put_name(description, entry->d_name);
        fwrite_unlocked(facts, sizeof facts, 1, description);
        if (is_dot(entry->d_name))
            continue;
        if (++state->entries > most)
            return -E2BIG;
        if (S_ISDIR(file.st_mode))
            put_name(subdirectories, entry->d_name);
    }
}

/* Close a stream, and return whether all that was written to it has arrived. */
static bool close_stream(FILE *stream)
{
    if (!stream)
        return false;
    bool has_failed = ferror(stream);
    return fclose(stream) == 0 && !has_failed;
}

int describe_directory(int fd, size_t most, struct directory_state *state)
{
    *state = (struct directory_state){0};
    FILE *description = open_memstream(&state->description, &state->description_size);
    FILE *subdirectories = open_memstream(&state->subdirectories, &state->subdirectories_size);
    int status = 0;
    if (description && subdirectories)
        status = describe_entries(fd, most, state, description, subdirectories);
    bool has_description = close_stream(description);
    bool has_subdirectories = close_stream(subdirectories);
    return has_description && has_subdirectories ? status : -ENOMEM;
}

bool dates_mapped_writes(int fd)
{
    struct statfs about;
    if (fstatfs(fd, &about) < 0)
        return false;
    return about.f_type == EXT4_SUPER_MAGIC || about.f_type == XFS_SUPER_MAGIC ||
           about.f_type == BTRFS_SUPER_MAGIC;
}
