/* Serves page faults a whole granule at a time. */
#include "pager.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>

#include "common/scope.h"
#include "handover.h"
#include "thread.h"

#ifndef USERFAULTFD_IOC_NEW
#define USERFAULTFD_IOC_NEW _IO(0xAA, 0)
#endif

static int faults;
static struct span ram, buffer;
static size_t *offsets; /* where each granule lies in the file */
static int file;

/* Note where a run's granules lie in the file, and register the run for faults. */
static int watch(struct span span, int fd, size_t offset)
{
    (void)fd;
    for (size_t at = 0; at < span.size; at += buffer.size)
        offsets[((size_t)(span.start - ram.start) + at) / buffer.size] = offset + at;
    struct uffdio_register request = {
        {(uintptr_t)span.start, span.size}, UFFDIO_REGISTER_MODE_MISSING, 0};
    TRY(ioctl(faults, UFFDIO_REGISTER, &request));
    return 0;
}

/* Copy one granule into place, skipping the pages that are present, and wake whoever waits. */
static int fill(size_t number)
{
    PASS(read_span(buffer, file, offsets[number]));
    uintptr_t start = (uintptr_t)ram.start + number * buffer.size;
    for (size_t at = 0; at < buffer.size;) {
        struct uffdio_copy copy = {
            .dst = start + at, .src = (uintptr_t)buffer.start + at, .len = buffer.size - at};
        if (ioctl(faults, UFFDIO_COPY, &copy) < 0 && errno != EEXIST && errno != EAGAIN)
            return -errno;
        at += copy.copy > 0 ? (size_t)copy.copy : errno == EEXIST ? PAGE : 0;
    }
    TRY(ioctl(faults, UFFDIO_WAKE, &(struct uffdio_range){start, buffer.size}));
    return 0;
}

static void *serve(void *unused)
{
    (void)unused;
    int status = 0;
    for (struct uffd_msg message; status == 0;)
        if (read(faults, &message, sizeof message) == sizeof message)
            status = fill((message.arg.pagefault.address - (uintptr_t)ram.start) / buffer.size);
        else if (errno != EINTR && errno != EAGAIN)
            status = -errno;
    dprintf(STDERR_FILENO, "the pager cannot read the saved memory: %s\n", strerror(-status));
    _exit(PAGER_FAILED);
}

int pager_start(int device, const struct memory_file *base, struct span memory)
{
    ram = memory;
    file = base->fd;
    buffer = (struct span){malloc(base->granule), base->granule};
    if (!buffer.start || !(offsets = calloc(base->count, sizeof *offsets)))
        return -ENOMEM;
    TRY(faults = ioctl(device, USERFAULTFD_IOC_NEW, O_CLOEXEC));
    TRY(ioctl(faults, UFFDIO_API, &(struct uffdio_api){.api = UFFD_API}));
    PASS(each_run(base, ram, watch));
    return start_thread(serve);
}
