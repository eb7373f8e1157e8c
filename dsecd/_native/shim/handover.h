/*
 * How the daemon hands QEMU its files.
 *
 * QEMU runs in a jail where it can open none of them. The shim, a library that is preloaded into
 * it, gets them from the daemon in one message on the abstract packet socket HANDOVER_SOCKET, with
 * a `struct handover` and the descriptors. Those get the numbers from HANDOVER_FIRST_FD on, in the
 * order of `enum handed`.
 */
#pragma once

#include <stdint.h>

#define HANDOVER_SOCKET "\0dsec-qemu"
#define HANDOVER_FIRST_FD 300
#define HANDOVER_MAX_LAYERS 128
#define LAYER_ALIGNMENT (2 << 20)
#define PAGER_FAILED 86 /* QEMU's exit code if its memory or layers cannot be read */

enum handed {
    HANDED_RAM,         /* an empty file; where QEMU maps it, it gets the guest's memory */
    HANDED_PMEM,        /* likewise, for the layers laid end to end */
    HANDED_SAVER,       /* a listening packet socket; see saving.h */
    HANDED_BASE,        /* a whole memory file, or /dev/null */
    HANDED_CHANGES,     /* a memory file of changes to the base, or /dev/null */
    HANDED_USERFAULTFD, /* that device if the base is to be paged in, or /dev/null */
    HANDED_FOR_QEMU,    /* from here on, the files that QEMU's arguments name */
    HANDED_LAYERS = 16,
};

#define HANDED(which) (HANDOVER_FIRST_FD + (which))

struct handover {
    uint32_t has_base, has_changes, is_paged, layer_count;
    uint64_t layer_sizes[HANDOVER_MAX_LAYERS];
};
