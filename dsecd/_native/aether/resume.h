/* What lets a new daemon take over, and keeps a request that is sent again from running twice. */
#pragma once

#include "op.h"

/* A new connection has come. Handles that it does not take up in time are given up. */
void resume_connected(void);

/* Releases a handle whose result may not have reached the client, and remembers its id. */
void resume_abandon(struct handle *handle);
bool resume_was_abandoned(const uint8_t id[AETHER_ID_SIZE]);

/* For the sandbox's idle limit. */
void resume_note_activity(void);
uint64_t resume_idle_ms(void);
