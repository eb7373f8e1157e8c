/*
 * Walks an overlay's upper directory, and its merged view where the upper directory is not enough.
 *
 * That is so in two cases. A renamed directory has only a redirect in the upper directory, and its
 * content stays in the layers. And when a file with several hard links is changed, only the name
 * that was used appears in the upper directory, although all names show the change.
 */
#include "changes.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/limits.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>

#include "common/scope.h"
#include "port.h"

#define MAX_DEPTH 256
#define DIRECTORY (O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_NOATIME | O_CLOEXEC)

/*
 * What a walk covers: the upper directory's entries, all that the view shows, or only the hard
 * links to changed files.
 */
enum source { UPPER, WHOLE_VIEW, ONLY_LINKS };

/*
 * The ctimes of the layers' hard-linked files that have changed, from the overlay's index. The view
 * shows each name of such a file with that time.
 */
static struct timespec *change_times;
static size_t time_count;
/*
 * Two tsearch(3) trees of hard-linked files: those in renamed directories, whose other names must
 * follow, and those whose content has been sent.
 */
static void *moved, *sent;
static bool is_first_pass; /* that pass only fills `moved` */
static char buffer[XATTR_SIZE_MAX];

struct identity {
    uint64_t device, inode;
};

static int compare(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(struct identity));
}

static bool has(void **tree, const struct stat *info)
{
    return tfind(&(struct identity){info->st_dev, info->st_ino}, tree, compare);
}

static int add(void **tree, const struct stat *info)
{
    struct identity *new = has(tree, info) ? NULL : malloc(sizeof *new);
    if (new) {
        *new = (struct identity){info->st_dev, info->st_ino};
        tsearch(new, tree, compare);
    }
    return has(tree, info) ? 0 : -ENOMEM;
}

static int piece(uint64_t offset, const void *data, size_t size)
{
    PASS(output(&(struct change_piece){offset, size}, sizeof(struct change_piece)));
    return output(data, size);
}

static int attributes(int fd)
{
    static char names[XATTR_LIST_MAX];
    ssize_t end = flistxattr(fd, names, sizeof names);
    for (const char *name = names; name - names < end; name += strlen(name) + 1) {
        ssize_t size = fgetxattr(fd, name, buffer, sizeof buffer);
        TRY(size);
        PASS(piece(0, name, strlen(name)));
        PASS(piece(0, buffer, (size_t)size));
    }
    return piece(0, "", 0);
}

static int content(int fd)
{
    for (off_t at = 0; (at = lseek(fd, at, SEEK_DATA)) >= 0;)
        for (off_t end = lseek(fd, at, SEEK_HOLE); at < end;) {
            ssize_t size = pread(fd, buffer, MIN((size_t)(end - at), sizeof buffer), at);
            if (size <= 0)
                return -EIO;
            PASS(piece((uint64_t)at, buffer, (size_t)size));
            at += size;
        }
    return errno == ENXIO ? 0 : -errno;
}

/* Output one entry: its record, name, extended attributes and content. */
static int record(int directory, const char *name, const struct stat *info, uint32_t flags,
                  int depth)
{
    bool is_linked = info->st_nlink > 1 && !S_ISDIR(info->st_mode);
    if (is_first_pass)
        return 0;
    flags |= is_linked && has(&sent, info) ? CHANGE_ALREADY_SENT : 0;
    if (is_linked)
        PASS(add(&sent, info));
    struct change change = {
        .size = (uint64_t)info->st_size,
        .device = is_linked ? info->st_dev : 0,
        .inode = is_linked ? info->st_ino : 0,
        .seconds = info->st_mtim.tv_sec,
        .nanoseconds = (uint32_t)info->st_mtim.tv_nsec,
        .mode = info->st_mode,
        .uid = info->st_uid,
        .gid = info->st_gid,
        .major = major(info->st_rdev),
        .minor = minor(info->st_rdev),
        .flags = flags,
        .depth = (uint16_t)depth,
        .name_size = (uint16_t)strlen(name),
    };
    scoped_fd fd = -1;
    if (S_ISREG(info->st_mode) || S_ISDIR(info->st_mode))
        TRY(fd = openat(directory, name,
                        O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOATIME | O_CLOEXEC));
    PASS(output(&change, sizeof change));
    PASS(output(name, change.name_size));
    PASS(attributes(fd));
    if (S_ISREG(info->st_mode) && !(flags & CHANGE_ALREADY_SENT))
        PASS(content(fd));
    if (S_ISLNK(info->st_mode)) {
        ssize_t size = readlinkat(directory, name, buffer, sizeof buffer);
        TRY(size);
        PASS(piece(0, buffer, (size_t)size));
    }
    return piece(0, "", 0);
}

static bool is_changed_link(const struct stat *info)
{
    for (size_t i = 0; i < time_count; i++)
        if (!memcmp(&change_times[i], &info->st_ctim, sizeof info->st_ctim))
            return true;
    return has(&moved, info);
}

static bool needs_links(void)
{
    return !is_first_pass && (time_count || moved);
}

/* An overlay marks a deleted entry with a character device whose number is 0. */
static bool is_whiteout(const struct stat *info)
{
    return S_ISCHR(info->st_mode) && !info->st_rdev;
}

static int walk(int view, int upper, enum source source, int depth);

static int visit(int view, int upper, const char *name, enum source source, int depth)
{
    struct stat info;
    bool is_in_upper = fstatat(upper, name, &info, AT_SYMLINK_NOFOLLOW) == 0;
    if (is_in_upper && source == ONLY_LINKS)
        return 0;
    if (is_in_upper && is_whiteout(&info))
        return record(upper, name, &info, 0, depth);
    TRY(fstatat(view, name, &info, AT_SYMLINK_NOFOLLOW));
    if (!S_ISDIR(info.st_mode)) {
        if (is_first_pass && source == WHOLE_VIEW && info.st_nlink > 1)
            PASS(add(&moved, &info));
        bool is_wanted = source != ONLY_LINKS || is_changed_link(&info);
        return is_wanted ? record(view, name, &info, 0, depth) : 0;
    }
    uint32_t flags = source == ONLY_LINKS ? CHANGE_ANCESTOR : 0;
    scoped_fd inner_upper = source == UPPER ? openat(upper, name, DIRECTORY) : -1;
    char mark = 0;
    fgetxattr(inner_upper, "trusted.overlay.opaque", &mark, 1);
    if (mark == 'y' || fgetxattr(inner_upper, "trusted.overlay.redirect", NULL, 0) > 0) {
        flags = CHANGE_OPAQUE;
        source = WHOLE_VIEW;
        close_fd(&inner_upper);
    }
    PASS(record(view, name, &info, flags, depth));
    scoped_fd inner_view = openat(view, name, DIRECTORY);
    TRY(inner_view);
    PASS(walk(inner_view, inner_upper, source, depth + 1));
    if (source == UPPER && needs_links())
        return walk(inner_view, inner_upper, ONLY_LINKS, depth + 1);
    return 0;
}

static int is_entry(const struct dirent *entry)
{
    return strcmp(entry->d_name, ".") && strcmp(entry->d_name, "..");
}

static int walk(int view, int upper, enum source source, int depth)
{
    if (depth > MAX_DEPTH)
        return -ENAMETOOLONG;
    struct dirent **entries;
    int status = 0;
    int count = scandirat(source == UPPER ? upper : view, ".", &entries, is_entry, NULL);
    TRY(count);
    for (int i = 0; i < count; free(entries[i++]))
        status = status ?: visit(view, upper, entries[i]->d_name, source, depth);
    free(entries);
    return status;
}

static int read_index(const char *path)
{
    struct dirent **entries;
    scoped_fd index = open(path, DIRECTORY);
    int count = scandirat(index, ".", &entries, is_entry, NULL);
    TRY(count);
    free(change_times);
    change_times = calloc((size_t)count + 1, sizeof *change_times);
    time_count = 0;
    struct stat info;
    for (int i = 0; i < count; free(entries[i++]))
        if (change_times && !fstatat(index, entries[i]->d_name, &info, AT_SYMLINK_NOFOLLOW) &&
            !is_whiteout(&info))
            change_times[time_count++] = info.st_ctim;
    free(entries);
    return change_times ? 0 : -ENOMEM;
}

int output_changes(const char *view_path, const char *upper_path, const char *index)
{
    scoped_fd view = open(view_path, DIRECTORY);
    TRY(view);
    scoped_fd upper = open(upper_path, DIRECTORY);
    TRY(upper);
    PASS(read_index(index));
    tdestroy(moved, free);
    tdestroy(sent, free);
    moved = sent = NULL;
    for (int pass = 0; pass < 2; pass++) {
        is_first_pass = pass == 0;
        PASS(walk(view, upper, UPPER, 0));
    }
    return needs_links() ? walk(view, upper, ONLY_LINKS, 0) : 0;
}
