/*
 * The node's disk, which the sandbox shares with its neighbours. aether holds one read-only file on
 * it, in which the daemon has written the reserve. `isolation/disk_settings.py` has the other side.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct disk_amounts {
    uint64_t bytes, entries;
};

struct disk_state {
    struct disk_amounts free, reserve;
    uint64_t size;
};

/* The descriptor is -1 in a guest, and in the container of a QEMU. */
void disk_init(int settings_file);

/* Returns false if this aether does not look after the disk. */
bool disk_read_state(struct disk_state *state);

/* One sandbox of the node at a time has the turn. It passes on by itself if aether dies. */
bool disk_try_lock(void);
void disk_unlock(void);
