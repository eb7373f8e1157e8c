/*
 * Freezes the sandbox when the node's disk runs low while no daemon is connected.
 *
 * Without a daemon, nobody can end a sandbox that fills the disk. So each aether that has processes
 * checks the disk itself, and freezes them when it runs low, as a pause does. The neighbours then
 * write nothing that could be lost, and the sandbox that took the space still has it when the next
 * daemon measures them. That daemon ends the hold with a PAUSE frame.
 */
#pragma once

#include <stdbool.h>

/* Start checking the disk if the daemon has gone. Call this in each iteration of the loop. */
void disk_hold_follow_daemon(void);

bool disk_hold_is_on(void);

/* End the hold. The caller then thaws the processes. */
void disk_hold_end(void);
