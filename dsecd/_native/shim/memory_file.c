/* Reads and writes memory files. */
#include "memory_file.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "common/scope.h"

static int move(struct span span, int fd, size_t offset, bool is_write)
{
    while (span.size) {
        ssize_t done = is_write ? pwrite(fd, span.start, span.size, (off_t)offset)
                                : pread(fd, span.start, span.size, (off_t)offset);
        if (done <= 0)
            return done ? -errno : -EIO;
        span.start += done;
        span.size -= (size_t)done;
        offset += (size_t)done;
    }
    return 0;
}

int read_span(struct span span, int fd, size_t offset)
{
    return move(span, fd, offset, false);
}

int write_span(struct span span, int fd, size_t offset)
{
    return move(span, fd, offset, true);
}

static struct span bits_of(const struct memory_file *file)
{
    return (struct span){(char *)file->bits, howmany(file->count, 8)};
}

int memory_file_new(struct memory_file *file, int fd, size_t size, size_t granule)
{
    if (!granule || granule % PAGE || size % granule)
        return -EBADMSG;
    *file = (struct memory_file){.fd = fd, .granule = granule, .count = size / granule};
    file->start = roundup(PAGE + bits_of(file).size, granule);
    return (file->bits = calloc(1, bits_of(file).size)) ? 0 : -ENOMEM;
}

int memory_file_open(struct memory_file *file, int fd, size_t size)
{
    struct memory_header header;
    PASS(read_span((struct span){(char *)&header, sizeof header}, fd, 0));
    if (memcmp(header.magic, MEMORY_MAGIC, sizeof header.magic) || header.format != MEMORY_FORMAT ||
        header.size != size)
        return -EBADMSG;
    PASS(memory_file_new(file, fd, size, header.granule));
    return read_span(bits_of(file), fd, PAGE);
}

int memory_file_finish(const struct memory_file *file)
{
    struct memory_header header = {{0}, MEMORY_FORMAT, file->count * file->granule, file->granule};
    memcpy(header.magic, MEMORY_MAGIC, sizeof header.magic);
    PASS(write_span(bits_of(file), file->fd, PAGE));
    return write_span((struct span){(char *)&header, sizeof header}, file->fd, 0);
}

int each_run(const struct memory_file *file, struct span ram,
             int (*act)(struct span span, int fd, size_t offset))
{
    size_t offset = file->start;
    for (size_t first = 0, end; first < file->count; first = end + 1) {
        for (end = first; has_granule(file, end);)
            end++;
        struct span span = {ram.start + first * file->granule, (end - first) * file->granule};
        if (span.size)
            PASS(act(span, file->fd, offset));
        offset += span.size;
    }
    return 0;
}
