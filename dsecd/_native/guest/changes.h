/*
 * What an overlay has changed, as a plan's output: a record for each entry, folders before what
 * they hold. Renamed folders come whole, and a changed file comes under all its names.
 *
 * After a record come its name, and then pieces, each a `struct change_piece` and its bytes: the
 * name and the value of each extended attribute, an empty piece, a link's target or the parts of
 * a file that are no holes, and another empty piece.
 */
#pragma once

#include <stdint.h>

enum change_flag {
    CHANGE_OPAQUE = 1,   /* the folder hides what the layers have there */
    CHANGE_ANCESTOR = 2, /* the folder is unchanged, and matters only if something in it does */
    CHANGE_ALREADY_SENT = 4,     /* the file has come under another name, and its content is left out */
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

int output_changes(const char *view, const char *upper, const char *index);
