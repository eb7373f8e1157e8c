/* The event loop. An idle aether sleeps in it with no timer. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define OWNER(pointer, type, member) ((type *)(void *)((char *)(pointer) - offsetof(type, member)))

/* Takes an item out of a list that is linked through `next`, if it is there. */
#define UNLINK(list, item)                                                         \
    for (__typeof__(item) *link_ = &(list); *link_; link_ = &(*link_)->next)       \
        if (*link_ == (item)) {                                                    \
            *link_ = (item)->next;                                                 \
            break;                                                                 \
        }

#define MILLISECOND 1000000ULL

/* Programs get this many times as long to react. It is above 1 under emulation. */
extern int slowness;
#define SCALED_MILLISECOND ((unsigned long long)slowness * MILLISECOND)

struct watch {
    int fd;
    uint32_t events; /* those now asked for */
    void (*ready)(struct watch *watch);
};

struct timer {
    struct timer *next;
    uint64_t deadline;
    void (*expired)(struct timer *timer);
};

int loop_init(void);

/* Handles one event or timer. */
void loop_run_once(void);

/* If it is set, the loop calls it just before it sleeps, and again when it has woken. */
extern void (*loop_sleep_hook)(bool is_awake);

/* The timers' clock, which stands still while the sandbox is paused. */
uint64_t now_ns(void);
uint64_t monotonic_ns(void);

/* How much longer than it meant to the loop has slept, in all. */
uint64_t loop_overslept_ns(void);

void loop_set_paused(bool paused);
bool loop_is_paused(void);

/* Asks for these epoll events; 0 asks for none. */
int watch_set(struct watch *watch, uint32_t events);
void watch_close(struct watch *watch);

void timer_set(struct timer *timer, uint64_t deadline);
void timer_cancel(struct timer *timer);

/* For polling: sets the timer to soon if `since` is recent, and to at most 0.1 s from now. */
void timer_poll(struct timer *timer, uint64_t since);

/* realloc that ends aether if the host has no memory left: the sandbox is then reported lost. */
void *reallocate(void *memory, size_t size);
char *copy_text(const char *text);
