/* The connection to the daemon. Operations outlive it, and a new connection replaces the old. */
#pragma once

#include "common/protocol.h"
#include "fields.h"

/*
 * Whether aether exits when its first connection ends. That of a container which was made ahead of
 * time does until the container has become a sandbox.
 */
enum tie { TIE_NONE, TIE_ALWAYS, TIE_UNTIL_USED };

/* Start with a first connection and a listener for later ones. Either may be -1. */
int channel_init(int connection, int listener, enum tie tie);

/* Hear that the container is a sandbox. The daemon says so with its first RELEASE. */
void channel_note_use(void);

/*
 * Begin a frame in the send buffer. The put_ functions add its payload, and the next flush sends
 * it.
 */
void frame_begin(enum frame_type type, const uint8_t id[AETHER_ID_SIZE]);
void put_u32(uint32_t value);
void put_u64(uint64_t value);
void put_raw(const void *data, size_t size);

/* Return whether a daemon is connected, and is not far behind in reading. */
bool channel_can_send(void);

void channel_flush(void);

bool channel_is_connected(void);

/* Answer a request with a REFUSED frame. */
void channel_refuse(const uint8_t id[AETHER_ID_SIZE], enum failure failure, int error);
