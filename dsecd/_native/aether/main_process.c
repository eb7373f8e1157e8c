/* Keeps the link /dev/.main pointing at the main process, and replaces it atomically. */
#include "main_process.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define LINK "/dev/.main"
#define NEW_LINK "/dev/.main.new"

bool main_process_has_id(const uint8_t id[AETHER_ID_SIZE])
{
    return !memcmp(id, "main            ", AETHER_ID_SIZE); /* as in dsecd/api/ops.py */
}

void main_process_set(pid_t pid)
{
    char target[32] = "/proc/1/.stand-in", present;
    if (pid)
        snprintf(target, sizeof target, "/proc/%d", pid);
    if (readlink(LINK, &present, 1) == 1 && symlink(target, NEW_LINK) == 0)
        rename(NEW_LINK, LINK);
}
