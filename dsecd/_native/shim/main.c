/*
 * The shim, a library that is preloaded into QEMU. It takes the daemon's descriptors, and puts the
 * guest's memory together.
 *
 * QEMU believes that the guest's memory and its layers are shared files, and so leaves them out of
 * a snapshot. In fact they are private mappings, and the files that QEMU knows of are empty. So
 * neither a guest's write nor a balloon's hole can reach a template or the cache.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include "common/scope.h"
#include "handover.h"
#include "pager.h"
#include "saving.h"

static struct handover handover;

static void check(int status, const char *what)
{
    if (status < 0) {
        dprintf(STDERR_FILENO, "cannot %s: %s\n", what, strerror(-status));
        _exit(PAGER_FAILED);
    }
}

static int take_descriptors(void)
{
    struct sockaddr_un address = {AF_UNIX, HANDOVER_SOCKET};
    scoped_fd daemon = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    socklen_t size = offsetof(struct sockaddr_un, sun_path) + sizeof HANDOVER_SOCKET - 1;
    TRY(connect(daemon, (struct sockaddr *)&address, size));
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof(int) * (HANDED_LAYERS + HANDOVER_MAX_LAYERS))];
    } control;
    struct msghdr message = {.msg_iov = &(struct iovec){&handover, sizeof handover},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    if (recvmsg(daemon, &message, 0) <= 0 || !CMSG_FIRSTHDR(&message) || message.msg_flags)
        return -EBADMSG;
    for (size_t i = 0; CMSG_LEN(i * sizeof(int)) < control.header.cmsg_len; i++) {
        scoped_fd fd = -1;
        memcpy(&fd, CMSG_DATA(&control.header) + i * sizeof fd, sizeof fd);
        TRY(dup2(fd, HANDED((int)i)));
    }
    return 0;
}

__attribute__((constructor)) static void begin(void)
{
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0); /* huge pages undo sharing and the balloon */
    check(take_descriptors(), "take the daemon's descriptors");
}

static int map_with(int protection, struct span span, int fd, size_t offset)
{
    int flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE | (fd < 0 ? MAP_ANONYMOUS : 0);
    long result = syscall(SYS_mmap, span.start, span.size, protection, flags, fd, offset);
    return result == -1 ? -errno : 0;
}

static int map_privately(struct span span, int fd, size_t offset)
{
    return map_with(PROT_READ | PROT_WRITE, span, fd, offset);
}

/* Build the guest's memory: zeros, then the base file mapped or paged in, then the changes. */
static int lay_out_ram(struct span ram)
{
    static struct memory_file base, changes;
    PASS(map_privately(ram, -1, 0));
    if (handover.has_base)
        PASS(memory_file_open(&base, HANDED(HANDED_BASE), ram.size));
    if (!handover.is_paged)
        PASS(each_run(&base, ram, map_privately));
    if (handover.has_changes)
        PASS(memory_file_open(&changes, HANDED(HANDED_CHANGES), ram.size));
    PASS(each_run(&changes, ram, read_span));
    free(changes.bits);
    if (handover.is_paged)
        PASS(pager_start(HANDED(HANDED_USERFAULTFD), &base, ram));
    close(HANDED(HANDED_CHANGES));
    close(HANDED(HANDED_USERFAULTFD));
    return saving_start(HANDED(HANDED_SAVER), &base, ram);
}

/*
 * Map the layers end to end. They are read-only, since KVM would make a private copy of each
 * writable page that a guest waits for.
 */
static int lay_out_layers(struct span pmem)
{
    PASS(map_with(PROT_READ, pmem, -1, 0));
    for (uint32_t i = 0; i < handover.layer_count; i++) {
        size_t size = handover.layer_sizes[i];
        PASS(map_with(PROT_READ, (struct span){pmem.start, size}, HANDED(HANDED_LAYERS + (int)i),
                      0));
        pmem.start += roundup(size, (size_t)LAYER_ALIGNMENT);
    }
    return 0;
}

static bool is_handed(int fd, enum handed which)
{
    struct stat given, handed;
    return !fstat(fd, &given) && !fstat(HANDED((int)which), &handed) &&
           given.st_dev == handed.st_dev && given.st_ino == handed.st_ino;
}

/* Stand in for the C library's mmap64, to catch QEMU's mappings of the two empty files. */
__attribute__((visibility("default"))) void *mmap64(void *address, size_t size, int protection,
                                                    int flags, int fd, off64_t offset)
{
    bool is_of_a_file = fd >= 0 && flags & MAP_FIXED && protection != PROT_NONE;
    if (is_of_a_file && is_handed(fd, HANDED_RAM))
        check(lay_out_ram((struct span){address, size}), "load the guest's memory");
    else if (is_of_a_file && is_handed(fd, HANDED_PMEM))
        check(lay_out_layers((struct span){address, size}), "map the layers");
    else
        return (void *)syscall(SYS_mmap, address, size, protection, flags, fd, offset);
    return address;
}
