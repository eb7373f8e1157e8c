/*
 * A guest's memory on disk: this header, a bit for each granule from offset PAGE on, and from the
 * next whole granule on, those whose bit is set. In a whole file the others are zeros; in a file
 * of changes they are the base's.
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
    size_t start;          /* of the first granule in the file */
    uint8_t *bits;
};

struct span {
    char *start;
    size_t size;
};

/* Both leave `bits` for the caller to free. */
int memory_file_new(struct memory_file *file, int fd, size_t size, size_t granule);
int memory_file_open(struct memory_file *file, int fd, size_t size);

int memory_file_finish(const struct memory_file *file);

static inline bool has_granule(const struct memory_file *file, size_t number)
{
    return number < file->count && file->bits[number / 8] >> number % 8 & 1;
}

/* For each run of granules that the file has: where it belongs in `ram`, and where it lies. */
int each_run(const struct memory_file *file, struct span ram,
             int (*act)(struct span span, int fd, size_t offset));

int read_span(struct span span, int fd, size_t offset);
int write_span(struct span span, int fd, size_t offset);
