/*
 * The two rules that keep timeouts fair on a busy node.
 *
 * A timeout's clock stops while the program waits for a CPU that others have. So an honest program
 * gets its time on a busy node, and an endless loop still times out, only later. aether and the
 * executor both follow these rules, and isolation/vm/guest_clock.py follows them for a VM.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define STARVED_AFTER_NS 5000000000ULL /* the wall time beyond the timeout */
#define STARVED_BELOW_ONE_IN 50

/*
 * Return how much of `wall_ns` does not count towards the timeout. Whatever CPU time the program
 * got always counts, so it gains nothing by keeping further threads waiting.
 */
static inline uint64_t uncounted_ns(uint64_t wall_ns, uint64_t cpu_ns, uint64_t stalled_ns)
{
    uint64_t off_cpu_ns = wall_ns > cpu_ns ? wall_ns - cpu_ns : 0;
    return stalled_ns < off_cpu_ns ? stalled_ns : off_cpu_ns;
}

/* Return whether the clock has run so little that waiting for the timeout is hopeless. */
static inline bool is_starved(uint64_t wall_ns, uint64_t counted_ns, uint64_t timeout_ns)
{
    return wall_ns > timeout_ns + STARVED_AFTER_NS && counted_ns < wall_ns / STARVED_BELOW_ONE_IN;
}
