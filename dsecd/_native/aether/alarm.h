/* A timer that keeps running while the sandbox is paused, unlike the timers of loop.h. */
#pragma once

#include "loop.h"

/*
 * Have `alarm->ready` called once, after `delay` nanoseconds, which must be more than 0. The
 * alarm's `fd` starts as -1. The handler must set the alarm again, or close it with watch_close.
 */
int alarm_set(struct watch *alarm, uint64_t delay);
