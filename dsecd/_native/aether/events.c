/* Counts events until they can be sent. The table is bounded, and drops kinds that do not fit. */
#include "events.h"

#include "channel.h"
#include "common/scope.h"

static struct {
    uint32_t call, times; /* an ioctl's request is in the upper half of `call` */
} pending[64];

void events_flush(void)
{
    if (!channel_can_send())
        return;
    for (size_t i = 0; i < COUNT(pending) && pending[i].times; i++) {
        frame_begin(FRAME_EVENT, (const uint8_t[AETHER_ID_SIZE]){0});
        put_u32(pending[i].call);
        put_u32(pending[i].times);
        pending[i].times = 0;
    }
}

static void count(uint32_t call)
{
    for (size_t i = 0; i < COUNT(pending); i++)
        if (!pending[i].times || pending[i].call == call) {
            pending[i].call = call;
            pending[i].times += pending[i].times < UINT32_MAX;
            return;
        }
}

void events_add(uint32_t what)
{
    count(what);
    events_flush();
}
