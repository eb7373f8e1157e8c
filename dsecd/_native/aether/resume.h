/* Lets a new daemon take over, and keeps a request that is sent again from running twice. */
#pragma once

#include "op.h"

/*
 * Mark all handles as orphans, since a new connection has come. Those that it does not resume in
 * time are abandoned.
 */
void resume_connected(void);

/*
 * Release a handle whose result may not have reached the client, and remember its id so that the
 * request is not run again.
 */
void resume_abandon(struct handle *handle);
bool resume_was_abandoned(const uint8_t id[AETHER_ID_SIZE]);

/* These measure the idle time, for the sandbox's idle limit. */
void resume_note_activity(void);
uint64_t resume_idle_ms(void);
