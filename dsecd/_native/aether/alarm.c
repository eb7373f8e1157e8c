/* An alarm is a timerfd that the event loop watches. */
#include "alarm.h"

#include <sys/epoll.h>
#include <sys/timerfd.h>

#include "common/scope.h"

#define SECOND (1000 * MILLISECOND)

int alarm_set(struct watch *alarm, uint64_t delay)
{
    if (alarm->fd < 0)
        TRY(alarm->fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC));
    struct itimerspec when = {.it_value = {(time_t)(delay / SECOND), (long)(delay % SECOND)}};
    TRY(timerfd_settime(alarm->fd, 0, &when, NULL));
    return watch_set(alarm, EPOLLIN);
}
