/*
 * What the daemon and a guest send each other on the virtio-serial port named "dsec".
 *
 * A packet is a header, its payload, and PACKET_END. A port has no connections, so a daemon that
 * takes one over first sends enough zeros to fill any packet that was cut short. That packet then
 * lacks its end and is dropped, and zeros between packets are skipped.
 */
#pragma once

#include <stdint.h>

#define GUEST_VERSION 1
#define PACKET_MAX_PAYLOAD 65000
#define PACKET_END 0xFF
#define PACKET_NONCE_SIZE 16

struct packet_header {
    uint8_t kind, version;
    uint16_t size;
};

enum packet_kind {
    PACKET_DATA = 1,   /* bytes to or from aether */
    PACKET_SYNC = 2,   /* hangs up on aether, and is echoed; the guest's first is all zeros */
    PACKET_PLAN = 3,   /* the launcher's actions, and those of actions.c */
    PACKET_OUTPUT = 4, /* a plan's output */
    PACKET_ANSWER = 5, /* ends a plan: how many actions succeeded, and an errno, as uint32 */
    PACKET_GONE = 6,   /* aether has hung up: its wait status as an int32, or -1 */
};
