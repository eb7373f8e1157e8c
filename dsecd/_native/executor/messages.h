/*
 * The messages between the daemon and an executor. They need no version, since both come from one
 * release and an executor ends with its daemon.
 *
 * A request is followed by its three lists of words, each word ending in a NUL; by the files that
 * describe its machine, if that has changed; by its own files; and by the input. The first request
 * starts the fork server, and each later one is a call.
 */
#pragma once

#include <stdint.h>

#define EXECUTOR_MAX_WORDS_SIZE (1 << 20)
#define EXECUTOR_MAX_FETCHED 256

struct executor_request {
    uint64_t wall_ns, cpu_ns, head, tail, stack_size, input_size, max_fetched_size;
    uint64_t awaits_empty;   /* the reply waits until all the call's processes have gone */
    uint64_t memory_size;    /* this and `cpu_count` are only shown: see machine.h */
    uint32_t argv_size;      /* in the first request, the interpreter's arguments, if any */
    uint32_t paths_size;     /* the files to fetch; in the first request, the paths to mask */
    uint32_t variables_size; /* only in the first request: the user, then the environment */
    uint32_t cpu_count, machine_file_count, file_count;
};

struct executor_file { /* followed by its name, with a NUL, and its content */
    uint64_t size;
    uint32_t name_size, mode;
};

enum executor_ending {
    EXECUTOR_BY_ITSELF,
    EXECUTOR_BY_WALL_TIME,
    EXECUTOR_BY_CPU_TIME,
    EXECUTOR_SERVER_DIED, /* the executor then ends */
    EXECUTOR_NO_SUCH_USER,
};

/*
 * A reply is followed by the outputs and then, for each path to fetch, by an int64_t size or -1 and
 * the content.
 */
struct executor_reply {
    uint64_t rest_size, started_ns, duration_ns, cpu_ns;
    uint64_t stalled_ns, memory_stalled_ns, io_stalled_ns, peak_kib, oom_kills;
    uint64_t total[2], retained[2];
    uint32_t ending, wait_status, exec_error;
    uint32_t was_starved; /* ended before it had had its time: see common/starvation.h */
};
