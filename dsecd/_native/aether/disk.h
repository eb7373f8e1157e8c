/*
 * The node's disk, which the sandbox shares with its neighbours. aether holds one read-only file on
 * it, in which the daemon has written the reserve: how much should stay free.
 * `isolation/disk_settings.py` writes that file.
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

/* Take the settings file. The descriptor is -1 in a guest, and in QEMU's jail. */
void disk_init(int settings_file);

/*
 * Read the disk's size, free space and reserve. Return false if this aether does not watch the
 * disk.
 */
bool disk_read_state(struct disk_state *state);

/*
 * These take and release a lock that one sandbox of the node holds at a time. It is a flock(2), so
 * the kernel releases it if aether dies.
 */
bool disk_try_lock(void);
void disk_unlock(void);
