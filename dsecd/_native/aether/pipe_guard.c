/*
 * The watchdog thread, which a timerfd wakes whenever the event loop stays in a handler too long.
 */
#include "pipe_guard.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include "cgroup.h"
#include "common/scope.h"
#include "loop.h"
#include "notifications.h"
#include "worker.h"

#define STUCK_AFTER_NS (20 * MILLISECOND)

static void on_frozen(struct watch *watch);
static struct watch frozen = {.fd = -1, .ready = on_frozen}; /* asks the loop to thaw */
static int commands_directory, alarm_fd = -1;

static _Atomic uint64_t awake_since;
static _Atomic bool is_guarding;

/* Return whether a file in /proc of the event loop's thread contains `word`. */
static bool is_in_loops_file(const char *name, const char *word)
{
    char path[64], text[256] = "";
    snprintf(path, sizeof path, "/proc/self/task/%d/%s", getpid(), name);
    scoped_fd fd = open(path, O_RDONLY | O_CLOEXEC);
    return read(fd, text, sizeof text - 1) > 0 && strstr(text, word);
}

/*
 * Return whether the loop seems to wait for a pipe's lock. Programs can notice a freeze, so this
 * asks the kernel first. Not every kernel says what a thread waits for, so a long wait counts too.
 */
static bool is_loop_waiting_for_a_lock(void)
{
    return is_in_loops_file("stat", ") D ") && (is_in_loops_file("wchan", "pipe") ||
                                                monotonic_ns() - awake_since > 10 * STUCK_AFTER_NS);
}

/*
 * Freeze every command. This lists the directory, since only the loop's thread may use the list of
 * cgroups.
 */
static void freeze_commands(void)
{
    DIR *directory = fdopendir(openat(commands_directory, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (!directory)
        return;
    for (const struct dirent *entry; (entry = readdir(directory));) {
        if (entry->d_type != DT_DIR || entry->d_name[0] == '.')
            continue;
        char path[sizeof entry->d_name + sizeof "/cgroup.freeze"];
        snprintf(path, sizeof path, "%s/cgroup.freeze", entry->d_name);
        scoped_fd control = openat(commands_directory, path, O_WRONLY | O_CLOEXEC);
        write_all(control, "1", 1);
    }
    closedir(directory);
}

static void *guard(void *unused)
{
    is_guarding = true;
    for (;;) {
        uint64_t expirations;
        if (read(alarm_fd, &expirations, sizeof expirations) < 0 && errno != EINTR)
            return unused;
        if (is_loop_waiting_for_a_lock()) {
            freeze_commands();
            eventfd_write(frozen.fd, 1);
        }
    }
}

static void on_frozen(struct watch *watch)
{
    eventfd_t times;
    eventfd_read(watch->fd, &times);
    cgroup_follow_pause();
}

static void follow_loop(bool is_awake)
{
    awake_since = monotonic_ns();
    struct timespec interval = {.tv_nsec = is_awake ? STUCK_AFTER_NS : 0};
    timerfd_settime(alarm_fd, 0, &(struct itimerspec){interval, interval}, NULL);
}

void pipe_guard_init(int commands)
{
    commands_directory = commands;
}

int pipe_guard_start(void)
{
    if (loop_sleep_hook)
        return 0;
    if (alarm_fd < 0)
        TRY(alarm_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC));
    if (frozen.fd < 0)
        TRY(frozen.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    PASS(watch_set(&frozen, EPOLLIN));
    PASS(worker_start_detached(guard, NULL));
    loop_sleep_hook = follow_loop;
    follow_loop(true);
    /*
     * A new thread may make a call that waits for the loop, as it does under AddressSanitizer. So
     * the loop touches no pipe until the guard is past its start.
     */
    while (!is_guarding)
        notifications_serve();
    return 0;
}
