#pragma once

#include "common/protocol.h"
#include "fields.h"

/* Acts on one frame from the daemon. Fields past those that it knows are ignored. */
void request_handle(const struct frame_header *header, struct fields *fields);

/* Sends the first frame of a new connection. */
void request_greet(void);

/* Ends any hold of the last daemon's. Only a pause or a short disk keeps the processes frozen. */
void request_go_on_without_daemon(void);
