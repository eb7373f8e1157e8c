/* The thread that writes a guest's memory to a memory file. */
#include "saving.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "common/scope.h"
#include "thread.h"

#define CHUNK (256 << 10) /* the store's chunk size, so equal granules are stored once */
#define MAX_GRANULES 32768 /* each run of them may become a mapping */
#define PRESENT (1ULL << 63)
#define SWAPPED (1ULL << 62)
#define OF_A_FILE (1ULL << 61)

static int listener;
static const struct memory_file *base;
static struct span ram;

static bool is_zero(const char *data, size_t size)
{
    return !data[0] && !memcmp(data, data + 1, size - 1);
}

/*
 * Set the bit of each granule that the guest has written to. In a private mapping,
 * /proc/self/pagemap shows such a page as present or swapped, and not of a file.
 */
static int mark_written(struct memory_file *file)
{
    static uint64_t entries[256];
    scoped_fd map = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    TRY(map);
    for (size_t at = 0; at < ram.size;) {
        size_t offset = ((uintptr_t)ram.start + at) / PAGE * sizeof *entries;
        PASS(read_span((struct span){(char *)entries, sizeof entries}, map, offset));
        for (size_t i = 0; i < COUNT(entries); i++, at += PAGE)
            if (entries[i] & (PRESENT | SWAPPED) && !(entries[i] & OF_A_FILE))
                file->bits[at / file->granule / 8] |= (uint8_t)(1 << at / file->granule % 8);
    }
    return 0;
}

/* Choose the granules that the file needs, leaving out zeros where it can, and write them. */
static int fill(struct memory_file *file, bool is_whole)
{
    PASS(mark_written(file));
    for (size_t number = 0; number < file->count; number++) {
        size_t at = number * file->granule;
        bool is_in_base = base->count && has_granule(base, at / base->granule);
        bool is_needed = has_granule(file, number) || (is_whole && is_in_base);
        if (is_needed && (is_whole || !is_in_base))
            is_needed = !is_zero(ram.start + at, file->granule);
        uint8_t bit = (uint8_t)(1 << number % 8), *byte = &file->bits[number / 8];
        *byte = is_needed ? *byte | bit : *byte & (uint8_t)~bit;
    }
    PASS(each_run(file, ram, write_span));
    return memory_file_finish(file);
}

static int save(int connection)
{
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof(int))];
    } control;
    char is_whole;
    struct msghdr message = {.msg_iov = &(struct iovec){&is_whole, 1}, .msg_iovlen = 1,
                             .msg_control = &control, .msg_controllen = sizeof control};
    if (recvmsg(connection, &message, MSG_CMSG_CLOEXEC) != 1 || !CMSG_FIRSTHDR(&message))
        return -EBADMSG;
    scoped_fd fd = -1;
    memcpy(&fd, CMSG_DATA(&control.header), sizeof fd);
    size_t granule = is_whole ? CHUNK : PAGE;
    while (is_whole && ram.size / granule > MAX_GRANULES && ram.size % (2 * granule) == 0)
        granule *= 2;
    struct memory_file file;
    PASS(memory_file_new(&file, fd, ram.size, granule));
    int status = fill(&file, is_whole);
    free(file.bits);
    return status;
}

static void *serve(void *unused)
{
    for (;;) {
        scoped_fd connection = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
        if (connection < 0 && errno != EINTR && errno != ECONNABORTED)
            return unused;
        int32_t error = -save(connection);
        send(connection, &error, sizeof error, MSG_NOSIGNAL);
    }
}

int saving_start(int listener_fd, const struct memory_file *base_file, struct span memory)
{
    listener = listener_fd;
    base = base_file;
    ram = memory;
    return start_thread(serve);
}
