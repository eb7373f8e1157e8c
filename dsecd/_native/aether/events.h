/* Reports events to the daemon: the system calls that aether has refused, and `enum event`. */
#pragma once

#include <stdint.h>

/* Send the events that are pending, if the channel can take them. */
void events_flush(void);

/* Report a refused call or an `enum event`, now or when a daemon is connected. */
void events_add(uint32_t what);
