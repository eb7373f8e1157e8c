/* Starting the shim's threads inside QEMU. */
#pragma once

#include <pthread.h>
#include <signal.h>

/* Start a thread with all signals blocked, so that it takes none of QEMU's. */
static inline int start_thread(void *(*run)(void *))
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&(pthread_t){0}, NULL, run, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return -error;
}
