/* The event loop, on epoll. An idle aether sleeps in it with no timer. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Return the structure that holds a member, as the kernel's container_of does. */
#define OWNER(pointer, type, member) ((type *)(void *)((char *)(pointer) - offsetof(type, member)))

/* Take an item out of a list that is linked through `next`, if it is there. */
#define UNLINK(list, item)                                                         \
    for (__typeof__(item) *link_ = &(list); *link_; link_ = &(*link_)->next)       \
        if (*link_ == (item)) {                                                    \
            *link_ = (item)->next;                                                 \
            break;                                                                 \
        }

#define MILLISECOND 1000000ULL

/* The factor on the time that programs get to react. It is above 1 under emulation. */
extern int slowness;
#define SCALED_MILLISECOND ((unsigned long long)slowness * MILLISECOND)

/* A descriptor, and the function to call when epoll reports it. */
struct watch {
    int fd;
    uint32_t events; /* the epoll events that are asked for now */
    void (*ready)(struct watch *watch);
};

struct timer {
    struct timer *next;
    uint64_t deadline;
    void (*expired)(struct timer *timer);
};

int loop_init(void);

/* Wait for one event or timer, and handle it. */
void loop_run_once(void);

/* If this is set, the loop calls it just before it sleeps, and again when it has woken. */
extern void (*loop_sleep_hook)(bool is_awake);

/* Return the time on the timers' clock, which stands still while the sandbox is paused. */
uint64_t now_ns(void);
uint64_t monotonic_ns(void);

/* Return the total time by which the loop has slept past its timers' deadlines. */
uint64_t loop_overslept_ns(void);

void loop_set_paused(bool paused);
bool loop_is_paused(void);

/* Ask for these epoll events, or with 0 for none. */
int watch_set(struct watch *watch, uint32_t events);
void watch_close(struct watch *watch);

void timer_set(struct timer *timer, uint64_t deadline);
void timer_cancel(struct timer *timer);

/* Set a timer for polling with back-off: soon if `since` is recent, and at most 0.1 s from now. */
void timer_poll(struct timer *timer, uint64_t since);

/* Call realloc, and exit if the host has no memory left. The sandbox is then reported lost. */
void *reallocate(void *memory, size_t size);
char *copy_text(const char *text);
