/* Keeps a bounded list of arrivals. The output of those that are dropped counts as the next's. */
#include "arrivals.h"

#include <string.h>
#include <sys/param.h>
#include <time.h>

#include "channel.h"

#define MAX_ARRIVALS 65536
#define MAX_PIECES 2048
#define MAX_BYTES (AETHER_MAX_CHUNK / 2)

/* Bytes that follow each other on one output within this time count as one arrival. */
#define SAME_MOMENT (10 * MILLISECOND)

static const struct arrival start;

/* Return a bit for each output that has grown from one arrival to the next. */
static int grown(const struct arrival *before, const struct arrival *after)
{
    return (after->totals[0] > before->totals[0]) | (after->totals[1] > before->totals[1]) << 1;
}

static void make_room(struct arrivals *arrivals)
{
    if (arrivals->capacity < MAX_ARRIVALS) {
        arrivals->capacity = MAX(2 * arrivals->capacity, 4);
        arrivals->all = reallocate(arrivals->all, arrivals->capacity * sizeof *arrivals->all);
        return;
    }
    arrivals->count /= 2;
    memcpy(arrivals->all, arrivals->all + arrivals->count, arrivals->count * sizeof *arrivals->all);
}

void arrivals_note(struct arrivals *arrivals, uint64_t first_total, uint64_t second_total)
{
    size_t count = arrivals->count;
    const struct arrival *last = count ? &arrivals->all[count - 1] : &start;
    struct arrival next = {.totals = {first_total, second_total}};
    if (!grown(last, &next))
        return;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    next.time_ns = (uint64_t)now.tv_sec * 1000 * MILLISECOND + (uint64_t)now.tv_nsec;
    if (count && next.time_ns - last->time_ns < SAME_MOMENT &&
        grown(count > 1 ? last - 1 : &start, last) == grown(last, &next)) {
        memcpy(arrivals->all[count - 1].totals, next.totals, sizeof next.totals);
        return;
    }
    if (count == arrivals->capacity)
        make_room(arrivals);
    arrivals->all[arrivals->count++] = next;
}

void arrivals_put(const struct arrivals *arrivals, const struct output *const outputs[2],
                  const uint64_t offsets[2])
{
    struct arrival sent = {.totals = {offsets[0], offsets[1]}};
    size_t index = arrivals->count, pieces = 0;
    while (index && grown(&sent, &arrivals->all[index - 1]))
        index--;
    for (uint64_t left = MAX_BYTES; index < arrivals->count; index++) {
        const struct arrival *arrival = &arrivals->all[index];
        for (uint32_t stream = 0; stream < 2; stream++) {
            uint64_t *offset = &sent.totals[stream], end = arrival->totals[stream];
            while ((*offset = output_first_retained(outputs[stream], *offset)) < end) {
                if (!left || pieces++ == MAX_PIECES)
                    return;
                put_u32(stream);
                put_u64(arrival->time_ns);
                uint64_t size = output_put(outputs[stream], *offset, MIN(end - *offset, left));
                *offset += size;
                left -= size;
            }
        }
    }
}
