/*
 * Lists what an overlay has changed, as a plan's output.
 *
 * There is a record for each entry, and a directory comes before what it holds. Renamed directories
 * come whole, and a changed file comes under all its names.
 *
 * After a record come its name and then pieces, each a `struct change_piece` and its bytes: the
 * name and the value of each extended attribute, an empty piece, a link's target or the parts of a
 * file that are not holes, and another empty piece.
 */
#pragma once

#include <stdint.h>

enum change_flag {
    CHANGE_OPAQUE = 1,   /* the directory hides what the layers have there */
    CHANGE_ANCESTOR = 2, /* the directory is unchanged, and only leads to possible changes */
    CHANGE_ALREADY_SENT = 4,     /* the content came under another name, and is left out */
};

struct change {
    uint64_t size, device, inode; /* the last two are 0 unless it has several names */
    int64_t seconds;
    uint32_t nanoseconds, mode, uid, gid, major, minor, flags;
    uint16_t depth, name_size;
};

struct change_piece {
    uint64_t offset, size;
};

/*
 * Output the changes. `view` is the mounted overlay, and `upper` and `index` are its upper and
 * index directories.
 */
int output_changes(const char *view, const char *upper, const char *index);
