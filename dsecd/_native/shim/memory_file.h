/*
 * The format of a guest's memory on disk.
 *
 * Memory is divided into granules of equal size. The file has a header, a bit for each granule from
 * offset PAGE on, and from the next whole granule on, the granules whose bit is set. In a whole
 * file the other granules are zeros. In a file of changes they are those of the base.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define PAGE 4096
#define MEMORY_MAGIC "DSECMEM"
#define MEMORY_FORMAT 1

struct memory_header {
    char magic[7];
    uint8_t format;
    uint64_t size, granule;
};

struct memory_file {
    int fd;
    size_t granule, count; /* `count` is 0 if there is no such file */
    size_t start;          /* the offset of the first granule in the file */
    uint8_t *bits;
};

/* A range of this process's memory. */
struct span {
    char *start;
    size_t size;
};

/*
 * The first of these describes a file to be written, and the second reads one's header and bits.
 * Both leave `bits` for the caller to free.
 */
int memory_file_new(struct memory_file *file, int fd, size_t size, size_t granule);
int memory_file_open(struct memory_file *file, int fd, size_t size);

/* Write the bits, and last the header. */
int memory_file_finish(const struct memory_file *file);

static inline bool has_granule(const struct memory_file *file, size_t number)
{
    return number < file->count && file->bits[number / 8] >> number % 8 & 1;
}

/*
 * Call `act` for each run of consecutive granules in the file, with where the run belongs in `ram`
 * and where it lies in the file.
 */
int each_run(const struct memory_file *file, struct span ram,
             int (*act)(struct span span, int fd, size_t offset));

int read_span(struct span span, int fd, size_t offset);
int write_span(struct span span, int fd, size_t offset);
