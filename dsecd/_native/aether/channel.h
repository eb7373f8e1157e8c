/* The connection to the daemon. Operations outlive it; a new connection replaces the old. */
#pragma once

#include "common/protocol.h"
#include "fields.h"

/* Either descriptor may be -1. If `tied`, aether exits when the connection ends. */
int channel_init(int connection, int listener, bool tied);

/* A frame is built in the send buffer, and leaves at the next flush. */
void frame_begin(enum frame_type type, const uint8_t id[AETHER_ID_SIZE]);
void put_u32(uint32_t value);
void put_u64(uint64_t value);
void put_raw(const void *data, size_t size);

/* Whether a daemon is connected, and not far behind. */
bool channel_can_send(void);

void channel_flush(void);

bool channel_is_connected(void);
void channel_refuse(const uint8_t id[AETHER_ID_SIZE], enum failure failure, int error);
