/* Fails the dangerous system calls that the filter hands over, and tells the daemon of them. */
#pragma once

#include <stdint.h>

/* Takes the filter's listener, or -1. */
int refusals_init(int listener);

/* Sends what has not been told yet. */
void refusals_report(void);

/* Tells the daemon, now or when one is connected, of a refused call or an `enum noted`. */
void refusals_note(uint32_t what);
