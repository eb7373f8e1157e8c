/* Fails the dangerous system calls that the filter hands over, and tells the daemon of them. */
#pragma once

/* Takes the filter's listener, or -1. */
int refusals_init(int listener);

/* Sends what has not been told yet. */
void refusals_report(void);
