/* Runs the event loop over one epoll descriptor and a sorted list of timers. */
#include "loop.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/param.h>
#include <time.h>

#include "common/scope.h"

int slowness = 1;
void (*loop_sleep_hook)(bool is_awake);

static int epoll_fd;
static struct timer *timers; /* soonest first */
static uint64_t paused_at, paused_for, overslept;

int loop_init(void)
{
    TRY(epoll_fd = epoll_create1(EPOLL_CLOEXEC));
    return 0;
}

uint64_t monotonic_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000 * MILLISECOND + (uint64_t)now.tv_nsec;
}

uint64_t now_ns(void)
{
    return (paused_at ?: monotonic_ns()) - paused_for;
}

uint64_t loop_overslept_ns(void)
{
    return overslept;
}

void loop_set_paused(bool paused)
{
    if (paused) {
        paused_at = paused_at ?: monotonic_ns();
    } else if (paused_at) {
        paused_for += monotonic_ns() - paused_at;
        paused_at = 0;
    }
}

bool loop_is_paused(void)
{
    return paused_at;
}

int watch_set(struct watch *watch, uint32_t events)
{
    if (watch->fd < 0 || events == watch->events)
        return 0;
    int action = !events ? EPOLL_CTL_DEL : watch->events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    TRY(epoll_ctl(epoll_fd, action, watch->fd, &(struct epoll_event){events, {.ptr = watch}}));
    watch->events = events;
    return 0;
}

void watch_close(struct watch *watch)
{
    watch_set(watch, 0); /* epoll would go on reporting it while a new child has a copy */
    close_fd(&watch->fd);
}

void timer_cancel(struct timer *timer)
{
    UNLINK(timers, timer);
}

void timer_set(struct timer *timer, uint64_t deadline)
{
    timer_cancel(timer);
    struct timer **link = &timers;
    while (*link && (*link)->deadline <= deadline)
        link = &(*link)->next;
    timer->deadline = deadline;
    timer->next = *link;
    *link = timer;
}

void timer_poll(struct timer *timer, uint64_t since)
{
    uint64_t now = now_ns();
    timer_set(timer, now + MIN(MAX((now - since) / 4, MILLISECOND), 100 * MILLISECOND));
}

void loop_run_once(void)
{
    int timeout = -1;
    if (timers) {
        uint64_t now = now_ns();
        if (timers->deadline <= now) {
            struct timer *timer = timers;
            timers = timer->next;
            timer->expired(timer);
            return;
        }
        uint64_t wait = (timers->deadline - now + MILLISECOND - 1) / MILLISECOND;
        timeout = paused_at ? -1 : (int)MIN(wait, INT_MAX);
    }
    /*
     * Events are taken one at a time, so that a handler may free any watch. The kernel rotates
     * among those that are ready.
     */
    struct epoll_event event;
    if (loop_sleep_hook)
        loop_sleep_hook(false);
    int count = epoll_wait(epoll_fd, &event, 1, timeout);
    if (loop_sleep_hook)
        loop_sleep_hook(true);
    if (timeout >= 0 && now_ns() > timers->deadline)
        overslept += now_ns() - timers->deadline;
    if (count == 1) {
        struct watch *watch = event.data.ptr;
        watch->ready(watch);
    }
}

void *reallocate(void *memory, size_t size)
{
    if (!(memory = realloc(memory, size ? size : 1)))
        _exit(ENOMEM);
    return memory;
}

char *copy_text(const char *text)
{
    return strcpy(reallocate(NULL, strlen(text) + 1), text);
}
