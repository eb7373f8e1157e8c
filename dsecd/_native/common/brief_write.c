/* Interrupts a write with a timer's signal. Without SA_RESTART, the write then fails with EINTR. */
#include "brief_write.h"

#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <time.h>

#include "scope.h"

static void on_signal(int number)
{
    (void)number;
}

int brief_write(const char *path, const char *text, unsigned milliseconds)
{
    scoped_fd fd = open(path, O_WRONLY | O_CLOEXEC);
    TRY(fd);
    TRY(sigaction(SIGRTMAX, &(struct sigaction){.sa_handler = on_signal}, NULL));
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGRTMAX};
    event._sigev_un._tid = gettid();
    timer_t timer;
    TRY(timer_create(CLOCK_MONOTONIC, &event, &timer));
    /* The timer repeats, since its first signal may come before the write has begun. */
    struct timespec time = {milliseconds / 1000, milliseconds % 1000 * 1000000L};
    timer_settime(timer, 0, &(struct itimerspec){time, time}, NULL);
    int status = write(fd, text, strlen(text)) < 0 ? -errno : 0;
    timer_delete(timer);
    return status;
}
