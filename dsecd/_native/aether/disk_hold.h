/*
 * While no daemon is connected, nobody can end a sandbox that fills the node's disk. So each aether
 * that has processes looks at the disk itself, and holds them still when it runs low, as a pause
 * does. The neighbours then write nothing that could be lost, and the sandbox that took the space
 * still has it when the next daemon measures them. That daemon ends the hold, with a PAUSE frame.
 */
#pragma once

#include <stdbool.h>

/* Starts to look if the daemon has gone. Call it on each turn of the loop. */
void disk_hold_follow_daemon(void);

bool disk_hold_is_on(void);

/* The caller then thaws the processes. */
void disk_hold_end(void);
