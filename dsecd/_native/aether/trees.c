/* Packs and unpacks trees, in a worker's thread. docs/protocol.md gives the stream's format. */
#include "trees.h"

#include <stdlib.h>
#include <sys/param.h>

#include "common/directory.h"
#include "entries.h"
#include "files.h"
#include "loop.h"
#include "paths.h"

#define MAX_DEPTH 256
#define PIECE_SIZE (256 << 10)

/* Files in /proc claim to be empty, and some go on for terabytes. */
#define MAX_UNSIZED_FILE (64 << 20)

/* As an entry's uid, this says that the entry has no owner of its own. */
#define NO_OWNER UINT32_MAX

struct transfer {
    struct content content;
    struct job *job;
    FILE *stream;
    uint64_t bytes_left, entries_left;
    uint32_t held, next_length; /* of a file: the bytes in `piece`, and the next piece's length */
    char location[PATH_MAX]; /* the current entry's path from the top, as far as it fits */
    char piece[PIECE_SIZE];
};

/*
 * Append a name to the location, and return the length to cut it back to. After an error the
 * location stays, to be reported.
 */
static size_t enter(struct transfer *transfer, const char *name)
{
    size_t length = strlen(transfer->location);
    snprintf(transfer->location + length, sizeof transfer->location - length, "/%s", name);
    return length;
}

static int run(struct job *job, int *fd, const char *mode, int (*work)(struct transfer *))
{
    struct transfer *transfer = reallocate(NULL, sizeof *transfer);
    scoped_file stream = entry_stream(fd, mode);
    transfer->job = job;
    transfer->stream = stream;
    transfer->bytes_left = job->argument;
    transfer->entries_left = job->max_entries;
    *transfer->location = '\0';
    int status = work(transfer);
    if (status < 0)
        write_all(job->error_path, transfer->location, strlen(transfer->location));
    free(transfer);
    return status;
}

/*
 * Send a file's record and content. A growing file is read as far as it reached when it was opened.
 */
static int pack_file(struct transfer *transfer, const char *name, int fd, const struct stat *file)
{
    uint64_t size = (uint64_t)file->st_size, left = size ?: MAX_UNSIZED_FILE + 1;
    if (size > transfer->bytes_left)
        return -EFBIG;
    PASS(entry_put(transfer->stream, name, file, -1, NULL));
    for (;;) {
        ssize_t got = read(fd, transfer->piece, MIN(left, PIECE_SIZE));
        TRY(got);
        uint32_t length = (uint32_t)got;
        if (length > transfer->bytes_left || (!size && length == left))
            return -EFBIG;
        transfer->bytes_left -= length;
        left -= length;
        fwrite(&length, sizeof length, 1, transfer->stream);
        fwrite(transfer->piece, 1, length, transfer->stream);
        if (ferror(transfer->stream))
            return -ECANCELED;
        if (!length)
            return 0;
    }
}

static int pack_directory(struct transfer *transfer, const char *name, int fd,
                          const struct stat *file, int depth);

/* Send one entry. Anything but a regular file or a directory is described, and never opened. */
static int pack_entry(struct transfer *transfer, int directory, const char *name, int depth)
{
    struct stat file;
    if (fstatat(directory, name, &file, AT_SYMLINK_NOFOLLOW) < 0)
        return errno == ENOENT ? 0 : -errno;
    if (!S_ISREG(file.st_mode) && !S_ISDIR(file.st_mode))
        return entry_put(transfer->stream, name, &file, directory, name);
    bool is_directory = S_ISDIR(file.st_mode);
    scoped_fd fd = is_directory ? path_open(directory, name, O_PATH | O_DIRECTORY | O_NOFOLLOW, 0)
                             : file_open_plain(transfer->job, directory, name, O_NOFOLLOW, &file);
    if (fd < 0)
        return fd == -ENOENT ? 0 : fd;
    return is_directory ? pack_directory(transfer, name, fd, &file, depth + 1)
                     : pack_file(transfer, name, fd, &file);
}

static int pack_directory(struct transfer *transfer, const char *name, int fd,
                          const struct stat *file, int depth)
{
    if (depth > MAX_DEPTH)
        return -ENAMETOOLONG;
    scoped_directory directory = open_listing(fd, ".");
    if (!directory)
        return -errno;
    PASS(entry_put(transfer->stream, name, file, -1, NULL));
    for (struct dirent *entry; (errno = 0, entry = readdir(directory));) {
        if (is_dot(entry->d_name))
            continue;
        if (!transfer->entries_left--)
            return -E2BIG;
        size_t length = enter(transfer, entry->d_name);
        PASS(pack_entry(transfer, fd, entry->d_name, depth));
        transfer->location[length] = '\0';
    }
    PASS(-errno);
    return entry_put(transfer->stream, "", &(struct stat){0}, -1, NULL);
}

static int pack(struct transfer *transfer)
{
    struct job *job = transfer->job;
    struct stat file;
    scoped_fd top = entry_open(job, &file);
    PASS(top);
    if (S_ISDIR(file.st_mode))
        return pack_directory(transfer, "", top, &file, 0);
    if (S_ISLNK(file.st_mode))
        return entry_put(transfer->stream, "", &file, top, "");
    scoped_fd fd = file_open_plain(job, AT_FDCWD, job->path, O_RDONLY, &file);
    PASS(fd);
    return pack_file(transfer, "", fd, &file);
}

int tree_pack(struct job *job)
{
    return run(job, &job->output, "w", pack);
}

static int take(struct transfer *transfer, void *data, size_t size)
{
    bool whole = fread(data, 1, size, transfer->stream) == size;
    return transfer->job->cancelled ? -ECANCELED : whole ? 0 : -EBADMSG;
}

/* Read the next entry's record and name. A link's target is left in `transfer->piece`. */
static int take_entry(struct transfer *transfer, struct entry *entry, char name[NAME_MAX + 1])
{
    PASS(take(transfer, entry, sizeof *entry));
    if (entry->name_size > NAME_MAX)
        return -ENAMETOOLONG;
    PASS(take(transfer, name, entry->name_size));
    PASS(take(transfer, transfer->piece, entry->target_size));
    name[entry->name_size] = transfer->piece[entry->target_size] = '\0';
    return strchr(name, '/') || is_dot(name) ? -EBADMSG : 0;
}

/* Read the start of a file's content. If `next_length` is then 0, `piece` holds all of it. */
static int take_first_piece(struct transfer *transfer)
{
    uint32_t *length = &transfer->next_length;
    transfer->held = 0;
    PASS(take(transfer, length, sizeof *length));
    if (!*length || *length > PIECE_SIZE)
        return 0;
    transfer->held = *length;
    PASS(take(transfer, transfer->piece, transfer->held));
    return take(transfer, length, sizeof *length);
}

static int write_pieces(struct job *job, struct content *content, int to)
{
    (void)job;
    struct transfer *transfer = OWNER(content, struct transfer, content);
    PASS(write_all(to, transfer->piece, transfer->held));
    for (uint32_t length = transfer->next_length; length;) {
        for (uint32_t size; (size = MIN(length, PIECE_SIZE)); length -= size) {
            PASS(take(transfer, transfer->piece, size));
            PASS(write_all(to, transfer->piece, size));
        }
        PASS(take(transfer, &length, sizeof length));
    }
    return 0;
}

/*
 * Write a file that has arrived whole under its own name, which takes far less time than renaming
 * a temporary file. Return -EEXIST if the name is taken.
 */
static int create_at_once(struct transfer *transfer, int directory, const char *name)
{
    scoped_fd fd = path_open(directory, name, O_WRONLY | O_CREAT | O_EXCL, 0600);
    PASS(fd);
    int status = write_all(fd, transfer->piece, transfer->held);
    if (status == 0)
        status = file_set_metadata(fd, &transfer->content);
    if (status < 0)
        unlinkat(directory, name, 0);
    return status;
}

static void get_times(const struct entry *entry, struct timespec times[2])
{
    int64_t rest = entry->modified_ns % 1000000000, borrowed = rest < 0;
    times[0] = (struct timespec){.tv_nsec = UTIME_OMIT};
    times[1].tv_sec = entry->modified_ns / 1000000000 - borrowed;
    times[1].tv_nsec = rest + borrowed * 1000000000;
}

/* Return whether an entry is to get its own owner. The job's argument asks for owners. */
static bool has_owner(const struct transfer *transfer, const struct entry *entry)
{
    return transfer->job->argument && entry->uid != NO_OWNER;
}

/* Unpack a symbolic link or a FIFO. */
static int unpack_special(struct transfer *transfer, int directory, const char *name,
                          const struct entry *entry)
{
    char temp[TEMP_NAME_SIZE];
    PASS(file_temp_name(temp));
    TRY(S_ISLNK(entry->mode) ? symlinkat(transfer->piece, directory, temp)
                             : mkfifoat(directory, temp, entry->mode & 0777));
    int status = 0;
    if (has_owner(transfer, entry))
        status = fchownat(directory, temp, entry->uid, entry->gid, AT_SYMLINK_NOFOLLOW);
    status = status < 0 || renameat(directory, temp, directory, name) < 0 ? -errno : 0;
    if (status < 0)
        unlinkat(directory, temp, 0);
    return status;
}

static int unpack_entry(struct transfer *transfer, int parent, const char *name,
                        const struct entry *entry, int depth, bool is_parent_new);

/*
 * Unpack a directory and all in it. A directory that exists, or a link to one, is added to, and
 * keeps its own mode unless the entry has an owner.
 */
static int unpack_directory(struct transfer *transfer, int parent, const char *name,
                            const struct entry *entry, int depth)
{
    if (depth > MAX_DEPTH)
        return -ENAMETOOLONG;
    scoped_fd directory = path_open(parent, name, O_PATH | O_DIRECTORY, 0);
    bool is_new = directory == -ENOENT;
    if (is_new) {
        TRY(mkdirat(parent, name, 0700));
        directory = path_open(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW, 0);
    }
    PASS(directory);
    if (is_new) /* set it now, since a retry after a failure finds the directory there */
        TRY(fchmod(directory, (entry->mode & 07777) | 0700));
    for (;;) {
        struct entry inner;
        char inner_name[NAME_MAX + 1];
        PASS(take_entry(transfer, &inner, inner_name));
        if (!inner.mode)
            break;
        size_t length = enter(transfer, inner_name);
        PASS(unpack_entry(transfer, directory, inner_name, &inner, depth + 1, is_new));
        transfer->location[length] = '\0';
    }
    struct timespec times[2];
    get_times(entry, times);
    const uint32_t owner[] = {entry->uid, entry->gid};
    struct content metadata = {.mode = entry->mode & 07777, .times = times};
    if (!has_owner(transfer, entry))
        return is_new ? file_set_metadata(directory, &metadata) : 0;
    metadata.owner = owner;
    scoped_fd opened = path_open(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW, 0);
    if (opened == -ENOTDIR || opened == -ELOOP) /* what a link leads to keeps its owner */
        return 0;
    PASS(opened);
    return file_set_metadata(opened, &metadata);
}

static int unpack_entry(struct transfer *transfer, int parent, const char *name,
                        const struct entry *entry, int depth, bool is_parent_new)
{
    if (S_ISDIR(entry->mode))
        return unpack_directory(transfer, parent, name, entry, depth);
    if (S_ISLNK(entry->mode) || (S_ISFIFO(entry->mode) && has_owner(transfer, entry)))
        return unpack_special(transfer, parent, name, entry);
    if (!S_ISREG(entry->mode))
        return -EBADMSG;
    struct timespec times[2];
    get_times(entry, times);
    const uint32_t owner[] = {entry->uid, entry->gid};
    transfer->content = (struct content){write_pieces, entry->mode & 07777, times, depth > 0,
                                         has_owner(transfer, entry) ? owner : NULL};
    PASS(take_first_piece(transfer));
    if (is_parent_new && !transfer->next_length) {
        int status = create_at_once(transfer, parent, name);
        if (status != -EEXIST)
            return status;
    }
    return file_store(transfer->job, parent, name, &transfer->content);
}

static int unpack(struct transfer *transfer)
{
    const char *path = transfer->job->path;
    struct entry top;
    char name[NAME_MAX + 1];
    PASS(take_entry(transfer, &top, name));
    scoped_fd parent = S_ISREG(top.mode) ? path_locate(path, name) : path_parent(path, name, true);
    if (parent == -EISDIR && S_ISDIR(top.mode)) { /* the path ends in "/" or "." */
        parent = path_make_directories(path);
        strcpy(name, ".");
    }
    PASS(parent);
    return unpack_entry(transfer, parent, name, &top, 0, false);
}

int tree_unpack(struct job *job)
{
    return run(job, &job->input, "r", unpack);
}
