#pragma once

#include "common/protocol.h"
#include "fields.h"

/* Acts on one frame from the daemon. Fields past those that it knows are ignored. */
void request_handle(const struct frame_header *header, struct fields *fields);

/* Sends the first frame of a new connection. */
void request_greet(void);

/* Freezes or thaws the processes, as disk_hold_is_on says, unless the sandbox is paused. */
void request_follow_disk_hold(void);
