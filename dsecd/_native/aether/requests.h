/* The entry points for what the daemon sends. */
#pragma once

#include "common/protocol.h"
#include "fields.h"

/* Act on one frame from the daemon. Fields beyond the known ones are ignored. */
void request_handle(const struct frame_header *header, struct fields *fields);

/* Send HELLO, the first frame of a new connection. */
void request_greet(void);

/*
 * End any hold that the last daemon had on the processes. Only a pause or a short disk keeps them
 * frozen.
 */
void request_go_on_without_daemon(void);
