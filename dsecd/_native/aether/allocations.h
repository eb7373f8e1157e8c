/*
 * Keeps `fallocate` from taking the node's disk faster than the daemon can notice.
 *
 * A write fills a disk at some speed, but one fallocate takes all of it at once, and an unlink gives
 * it back as quickly. So the filter has each such call wait for aether, which lets it go ahead if
 * it leaves the reserve, or half of what is free. The decision rests on the length alone: that is
 * in a register, whereas another thread could swap the descriptor after aether had looked at it.
 */
#pragma once

#include "call.h"

/* Answers the call, at once or when its turn comes. */
void allocations_request(const struct call *call);
