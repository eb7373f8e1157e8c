/* Finds the port's device, and frames the packets of packets.h on it. */
#include "port.h"

#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "common/scope.h"

#define LARGEST (sizeof(struct packet_header) + UINT16_MAX + 1)

int port = -1, aether = -1;
bool is_child, is_quiesced;

/* Open the port that a `name` file in sysfs belongs to, if it is ours. */
static void try_port(char *name_file)
{
    char text[64] = {0};
    scoped_fd fd = open(name_file, O_RDONLY | O_CLOEXEC);
    if (read(fd, text, sizeof text - 1) > 0 && !strcmp(text, "dsec\n")) {
        *strrchr(name_file, '/') = '\0';
        snprintf(text, sizeof text, "/dev%s", strrchr(name_file, '/'));
        port = open(text, O_RDWR | O_CLOEXEC);
    }
}

int port_open(void)
{
    for (int tries = 0; port < 0 && tries < 6000; tries++) { /* a port gets its name late */
        glob_t found = {0};
        glob("/sys/class/virtio-ports/*/name", 0, NULL, &found);
        for (size_t i = 0; i < found.gl_pathc; i++)
            try_port(found.gl_pathv[i]);
        globfree(&found);
        if (port < 0)
            usleep(10000);
    }
    return port < 0 ? -ENODEV : 0;
}

int port_receive(void (*take)(enum packet_kind kind, const char *payload, size_t size))
{
    static char buffer[2 * LARGEST];
    static size_t end;
    ssize_t size = read(port, buffer + end, sizeof buffer - end);
    TRY(size);
    if (size == 0)
        usleep(100000); /* no daemon is connected, and no event says when one comes */
    end += (size_t)size;

    size_t at = 0;
    for (struct packet_header header;;) {
        while (at < end && !buffer[at])
            at++;
        if (end - at < sizeof header)
            break;
        memcpy(&header, buffer + at, sizeof header);
        size_t next = at + sizeof header + header.size + 1;
        if (next > end)
            break;
        if ((uint8_t)buffer[next - 1] == PACKET_END)
            take(header.kind, buffer + at + sizeof header, header.size);
        at = next;
    }
    if (at)
        memmove(buffer, buffer + at, end -= at);
    return 0;
}

int port_send(enum packet_kind kind, const void *payload, size_t size)
{
    static uint8_t packet[LARGEST];
    struct packet_header header = {(uint8_t)kind, GUEST_VERSION, (uint16_t)size};
    memcpy(packet, &header, sizeof header);
    memcpy(packet + sizeof header, payload, size);
    packet[sizeof header + size] = PACKET_END;
    return write_all(port, packet, sizeof header + size + 1);
}

static char unsent[PACKET_MAX_PAYLOAD];
static size_t unsent_size;

int output_flush(void)
{
    size_t size = unsent_size;
    unsent_size = 0;
    return size ? port_send(PACKET_OUTPUT, unsent, size) : 0;
}

int output(const void *data, size_t size)
{
    for (const char *next = data; size;) {
        size_t part = MIN(size, sizeof unsent - unsent_size);
        memcpy(unsent + unsent_size, next, part);
        next += part;
        size -= part;
        unsent_size += part;
        if (unsent_size == sizeof unsent)
            PASS(output_flush());
    }
    return 0;
}
