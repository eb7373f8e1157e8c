/* Reads the state of the node's disk through the descriptor of the settings file. */
#include "disk.h"

#include <sys/file.h>
#include <sys/statfs.h>
#include <unistd.h>

static int file = -1;

void disk_init(int settings_file)
{
    file = settings_file;
}

bool disk_read_state(struct disk_state *state)
{
    struct statfs disk;
    struct {
        uint64_t format;
        struct disk_amounts reserve;
    } settings = {0};
    if (file < 0 || fstatfs(file, &disk) < 0 || pread(file, &settings, sizeof settings, 0) < 0)
        return false;
    *state = (struct disk_state){
        .free.bytes = disk.f_bavail * (uint64_t)disk.f_frsize,
        .free.entries = disk.f_files ? disk.f_ffree : UINT64_MAX, /* Btrfs does not count them */
        .reserve = settings.reserve,
        .size = disk.f_blocks * (uint64_t)disk.f_frsize,
    };
    return true;
}

bool disk_try_lock(void)
{
    return flock(file, LOCK_EX | LOCK_NB) == 0;
}

void disk_unlock(void)
{
    flock(file, LOCK_UN);
}
