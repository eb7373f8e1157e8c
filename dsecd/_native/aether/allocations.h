/*
 * Keeps `fallocate` from taking the node's disk faster than the daemon can notice.
 *
 * Writes fill a disk gradually, but one fallocate can take all of it at once, and an unlink gives
 * it back as quickly. So the seccomp filter makes each such call wait for aether, which lets it go
 * ahead if it leaves the disk's reserve, or half of what is free. The decision rests on the length
 * alone. That is in a register, whereas another thread could swap the descriptor after aether had
 * looked at it.
 */
#pragma once

#include "call.h"

/* Answer a fallocate, at once or when earlier allocations have finished. */
void allocations_request(const struct call *call);
