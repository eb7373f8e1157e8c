/* A timer that also runs while the sandbox is paused, as those of loop.h do not. */
#pragma once

#include "loop.h"

/*
 * Has `alarm->ready` called once, after that many nanoseconds, which must be more than 0. The
 * alarm's `fd` starts as -1. The handler must set the alarm again, or close it with watch_close.
 */
int alarm_set(struct watch *alarm, uint64_t delay);
