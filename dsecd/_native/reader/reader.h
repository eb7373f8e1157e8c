/*
 * The front of the layer server: threads that take every request from /dev/fuse.
 *
 * They answer a read of verified chunks straight from the cache's file. Any other read is passed to
 * Python through a pipe, and any other request to libfuse through a socket.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define MAX_RECORDED_READS 32768

/* What the cache's file holds of a chunk. The numbers are stored in partial files. */
enum chunk_state {
    CHUNK_MISSING = 0,
    CHUNK_UNCHECKED = 1, /* there is data, which has to be compared with its hash before use */
    CHUNK_VERIFIED = 2,
    CHUNK_USED = 3, /* verified, and read since the eviction's last sweep */
    CHUNK_ZEROS = 4,
};

/*
 * One open layer. Python owns the memory, and gives the struct's address to the kernel as the file
 * handle. It keeps all of it until the kernel has released that handle.
 */
struct served_layer {
    int fd;
    uint64_t size; /* this includes the zeros that follow the last chunk */
    uint32_t chunks, metadata_chunks;
    const uint64_t *starts; /* the offset of each chunk, and then the end of the last */
    uint8_t *states;
    uint64_t evictions;

    /* What has been read of the files' content, for prefetch lists and for fetching ahead. */
    uint32_t *ranks; /* for each chunk, its place in the order of first reads from 1, or 0 */
    uint32_t last_rank;
    uint64_t *first_reads; /* an offset and a size for each of the first MAX_RECORDED_READS */
    uint64_t read_count;
};

/*
 * A read that Python hears of. If `request` is 0, it has been answered, and there are missing
 * chunks near it. If `inode` is 0 too, the connection has been aborted.
 */
struct passed_read {
    uint64_t request, inode, offset, size;
};

struct reader {
    int device, libfuse, passed_reads;
    uint32_t chunks_behind, chunks_ahead; /* how far "near" reaches */
    double *hits;
};

/* Start the threads, which run until the process exits. Return 0 or a negative errno. */
int reader_start(struct reader *reader, unsigned threads);

/* Change a chunk's state only if it is `from`, since other threads change it too. */
void chunk_change_state(struct served_layer *layer, uint32_t number, uint8_t from, uint8_t to);

/* Mark a chunk as missing. Its bytes may be destroyed once this has returned, and no earlier. */
void chunk_evict(struct served_layer *layer, uint32_t number);
