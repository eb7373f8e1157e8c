#include "refusals.h"

#include "channel.h"
#include "common/scope.h"

static struct {
    uint32_t call, times; /* an ioctl's request is in the upper half of `call` */
} untold[64];

void refusals_report(void)
{
    if (!channel_has_room())
        return;
    for (size_t i = 0; i < COUNT(untold) && untold[i].times; i++) {
        frame_begin(FRAME_NOTED, (const uint8_t[AETHER_ID_SIZE]){0});
        put_u32(untold[i].call);
        put_u32(untold[i].times);
        untold[i].times = 0;
    }
}

static void count(uint32_t call)
{
    for (size_t i = 0; i < COUNT(untold); i++)
        if (!untold[i].times || untold[i].call == call) {
            untold[i].call = call;
            untold[i].times += untold[i].times < UINT32_MAX;
            return;
        }
}

void refusals_note(uint32_t what)
{
    count(what);
    refusals_report();
}
