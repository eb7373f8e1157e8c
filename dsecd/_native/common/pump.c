/* Splices or sends for as long as a connection stays busy. */
#include "pump.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <time.h>

#include "scope.h"

#define STEP_BYTES (1 << 20)
#define IDLE_MS 5
#define TURN_NS 50000000

struct job {
    int source, pipe_in, pipe_out, target;
    const char *end; /* of the data to send, or NULL to splice */
};

static uint64_t cpu_ns;

static uint64_t read_clock(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

/* Make one system call, and return the bytes that it has moved, or a negative errno. */
static ssize_t step(struct pump *pump, const struct job *job)
{
    const unsigned flags = SPLICE_F_MOVE | SPLICE_F_NONBLOCK;
    bool is_reading = !pump->pending;
    size_t size = MIN(pump->pending, STEP_BYTES);
    ssize_t moved;
    if (__atomic_load_n(&pump->is_stopped, __ATOMIC_SEQ_CST) || (job->end && is_reading))
        return 0;
    if (job->end)
        moved = send(job->target, job->end - pump->pending, size, MSG_NOSIGNAL);
    else if (is_reading)
        moved = splice(job->source, NULL, job->pipe_in, NULL, STEP_BYTES, flags);
    else
        moved = splice(job->pipe_out, NULL, job->target, NULL, size, flags);
    if (moved < 0)
        return -errno;
    pump->pending = is_reading ? (size_t)moved : pump->pending - (size_t)moved;
    return moved;
}

/*
 * Wait briefly for the socket that the next step needs, and return whether it is ready. It may have
 * been closed meanwhile, and its number reused. That does no harm, as the step then does nothing.
 */
static bool await_socket(const struct pump *pump, const struct job *job)
{
    struct pollfd socket = {.fd = job->source, .events = POLLIN};
    if (pump->pending)
        socket = (struct pollfd){.fd = job->target, .events = POLLOUT};
    return poll(&socket, 1, IDLE_MS) > 0;
}

static int take_turn(struct pump *pump, const struct job *job)
{
    uint64_t deadline = read_clock(CLOCK_MONOTONIC) + TURN_NS;
    uint64_t counted = read_clock(CLOCK_THREAD_CPUTIME_ID);
    bool has_just_waited = false;
    while (read_clock(CLOCK_MONOTONIC) < deadline) {
        pthread_mutex_lock(&pump->lock);
        ssize_t moved = step(pump, job);
        pthread_mutex_unlock(&pump->lock);
        uint64_t used = read_clock(CLOCK_THREAD_CPUTIME_ID);
        __atomic_add_fetch(&cpu_ns, used - counted, __ATOMIC_RELAXED);
        counted = used;
        if (moved <= 0 && moved != -EAGAIN)
            return (int)moved;
        /* A socket that is ready and gives nothing is at TCP's urgent mark. */
        if (moved == -EAGAIN && (has_just_waited || !await_socket(pump, job)))
            return 0;
        has_just_waited = moved == -EAGAIN;
    }
    return 0;
}

int pump_splice(struct pump *pump, int source, int pipe_in, int pipe_out, int target)
{
    return take_turn(pump, &(struct job){source, pipe_in, pipe_out, target, NULL});
}

int pump_send(struct pump *pump, const char *end, int target)
{
    return take_turn(pump, &(struct job){-1, -1, -1, target, end});
}

void pump_stop(struct pump *pump)
{
    /* The flag is set first, since the thread could take the lock again and again before us. */
    __atomic_store_n(&pump->is_stopped, true, __ATOMIC_SEQ_CST);
    pthread_mutex_lock(&pump->lock);
    pthread_mutex_unlock(&pump->lock);
}

uint64_t pump_cpu_ns(void)
{
    return __atomic_load_n(&cpu_ns, __ATOMIC_RELAXED);
}
