/* Tells the daemon of the system calls that aether has refused, and of what else it has noted. */
#pragma once

#include <stdint.h>

/* Sends what has not been told yet. */
void events_flush(void);

/* Tells the daemon, now or when one is connected, of a refused call or an `enum noted`. */
void events_add(uint32_t what);
