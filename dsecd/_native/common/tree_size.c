/* Walks a tree without recursion and with one directory open, so that no depth is too great. */
#include "tree_size.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "directory.h"

/*
 * One directory on the path from the top. Only the innermost is open. The walk goes back up by
 * "..", and checks against `inode` that it has arrived where it came from.
 */
struct level {
    ino_t inode;
    char *waiting; /* the names of its subdirectories that are still to be entered */
    size_t size;
};

struct walk {
    struct level *levels;
    size_t depth, capacity;
    struct tree_size enough, *size;
};

static bool has_enough(const struct walk *walk)
{
    return walk->size->bytes >= walk->enough.bytes || walk->size->entries >= walk->enough.entries;
}

static int postpone(struct level *level, const char *name)
{
    size_t size = strlen(name) + 1;
    char *grown = realloc(level->waiting, level->size + size);
    if (!grown)
        return -ENOMEM;
    level->waiting = grown;
    memcpy(grown + level->size, name, size);
    level->size += size;
    return 0;
}

static const char *take_last(struct level *level)
{
    const char *previous = memrchr(level->waiting, 0, level->size - 1);
    level->size = previous ? (size_t)(previous + 1 - level->waiting) : 0;
    return level->waiting + level->size;
}

/*
 * Count a directory's entries, and note its subdirectories. A file with N hard links counts 1/N of
 * its size under each name.
 */
static int enter(struct walk *walk, DIR *directory)
{
    if (walk->depth == walk->capacity) {
        struct level *grown = reallocarray(walk->levels, walk->capacity * 2 + 16, sizeof *grown);
        if (!grown)
            return -ENOMEM;
        walk->levels = grown;
        walk->capacity = walk->capacity * 2 + 16;
    }
    struct stat file;
    TRY(fstat(dirfd(directory), &file));
    struct level *level = &walk->levels[walk->depth++];
    *level = (struct level){.inode = file.st_ino};
    walk->size->bytes += (uint64_t)file.st_blocks * 512;
    for (struct dirent *entry; !has_enough(walk) && (entry = readdir(directory));) {
        if (is_dot(entry->d_name) ||
            fstatat(dirfd(directory), entry->d_name, &file, AT_SYMLINK_NOFOLLOW))
            continue;
        walk->size->entries++;
        if (S_ISDIR(file.st_mode))
            PASS(postpone(level, entry->d_name));
        else if (file.st_nlink)
            walk->size->bytes += (uint64_t)file.st_blocks * 512 / file.st_nlink;
    }
    return 0;
}

static int visit_all(struct walk *walk, const char *path)
{
    scoped_directory directory = open_listing(AT_FDCWD, path);
    if (!directory)
        return -errno;
    PASS(enter(walk, directory));
    for (;;) {
        struct level *level = &walk->levels[walk->depth - 1];
        bool down = level->size;
        if (has_enough(walk) || (!down && walk->depth == 1))
            return 0;
        DIR *next = open_listing(dirfd(directory), down ? take_last(level) : "..");
        if (!next && down)
            continue; /* the directory has gone meanwhile */
        if (!next)
            return -EAGAIN;
        close_listing(&directory);
        directory = next;
        if (down) {
            PASS(enter(walk, directory));
            continue;
        }
        free(walk->levels[--walk->depth].waiting);
        struct stat file;
        if (fstat(dirfd(directory), &file) < 0 ||
            file.st_ino != walk->levels[walk->depth - 1].inode)
            return -EAGAIN;
    }
}

int measure_tree(const char *path, struct tree_size enough, struct tree_size *size)
{
    struct walk walk = {.enough = enough, .size = size};
    int status = visit_all(&walk, path);
    while (walk.depth)
        free(walk.levels[--walk.depth].waiting);
    free(walk.levels);
    return status;
}
