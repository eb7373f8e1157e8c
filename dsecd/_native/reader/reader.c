/* Answers FUSE reads of cached chunks, and passes every other request on. */
#include "reader.h"

#include <linux/fuse.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include "common/scope.h"

/* The kernel refuses a buffer that is smaller than libfuse's own: 256 pages, and a header. */
#define BUFFER_PAGES 258
#define MAX_LIBFUSE_REPLY 8192
#define STACK_BYTES (256 << 10)

struct range {
    uint64_t start, end;
    uint32_t first, stop; /* the chunks that it touches, from `first` to before `stop` */
};

struct worker {
    struct reader *reader;
    size_t capacity;
    char buffer[];
};

static uint8_t state_of(const struct served_layer *layer, uint32_t number)
{
    return __atomic_load_n(&layer->states[number], __ATOMIC_SEQ_CST);
}

void chunk_change_state(struct served_layer *layer, uint32_t number, uint8_t from, uint8_t to)
{
    __atomic_compare_exchange_n(&layer->states[number], &from, to, false, __ATOMIC_SEQ_CST,
                                __ATOMIC_SEQ_CST);
}

void chunk_evict(struct served_layer *layer, uint32_t number)
{
    __atomic_store_n(&layer->states[number], CHUNK_MISSING, __ATOMIC_SEQ_CST);
    __atomic_add_fetch(&layer->evictions, 1, __ATOMIC_SEQ_CST);
}

/* Return how many chunks end at or before an offset. */
static uint32_t chunks_before(const struct served_layer *layer, uint64_t offset)
{
    uint32_t low = 0, high = layer->chunks;
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        if (layer->starts[middle + 1] <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static struct range range_of(const struct served_layer *layer, const struct fuse_read_in *asked)
{
    struct range range = {.start = MIN(asked->offset, layer->size)};
    range.end = MIN(range.start + asked->size, layer->size);
    range.first = range.stop = chunks_before(layer, range.start);
    while (range.stop < layer->chunks && layer->starts[range.stop] < range.end)
        range.stop++;
    return range;
}

/* Record a read of the files' content. Return whether it is the first of any of its chunks. */
static bool record(struct served_layer *layer, struct range range)
{
    if (range.first < layer->metadata_chunks)
        return false;
    uint64_t count = __atomic_fetch_add(&layer->read_count, 1, __ATOMIC_RELAXED);
    if (count < MAX_RECORDED_READS) {
        __atomic_store_n(&layer->first_reads[2 * count], range.start, __ATOMIC_RELAXED);
        __atomic_store_n(&layer->first_reads[2 * count + 1], range.end - range.start,
                         __ATOMIC_RELEASE);
    }
    bool is_first = false;
    for (uint32_t number = range.first; number < range.stop; number++) {
        if (!__atomic_load_n(&layer->ranks[number], __ATOMIC_RELAXED)) {
            uint32_t rank = __atomic_add_fetch(&layer->last_rank, 1, __ATOMIC_RELAXED);
            __atomic_store_n(&layer->ranks[number], rank, __ATOMIC_RELAXED);
            is_first = true;
        }
    }
    return is_first;
}

static bool has_missing_neighbours(const struct reader *reader, const struct served_layer *layer,
                                   struct range range)
{
    uint32_t stop = MIN(range.stop + reader->chunks_ahead, layer->chunks);
    for (uint32_t number = range.first - MIN(range.first, reader->chunks_behind); number < stop;
         number++)
        if (state_of(layer, number) == CHUNK_MISSING)
            return true;
    return false;
}

/* Clear the part of `data`, which holds `range`, that lies between two offsets of the layer. */
static void clear(char *data, struct range range, uint64_t start, uint64_t end)
{
    start = MAX(start, range.start);
    end = MIN(end, range.end);
    if (start < end)
        memset(data + (start - range.start), 0, end - start);
}

/*
 * Read a range from the cache's file, and return whether all of it is right.
 *
 * No lock keeps a chunk from being evicted meanwhile, which would turn it into zeros. But an
 * eviction is counted after the chunk is marked as missing, and before its bytes go. So if the
 * chunks were verified, and the count is the same after the read, the bytes were still there.
 */
static bool read_cached(struct served_layer *layer, struct range range, char *data)
{
    uint64_t evictions = __atomic_load_n(&layer->evictions, __ATOMIC_SEQ_CST);
    for (uint32_t number = range.first; number < range.stop; number++)
        if (state_of(layer, number) < CHUNK_VERIFIED)
            return false;

    size_t size = range.end - range.start;
    if (pread(layer->fd, data, size, (off_t)range.start) != (ssize_t)size)
        return false;
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    if (__atomic_load_n(&layer->evictions, __ATOMIC_SEQ_CST) != evictions)
        return false;

    /* Zeros are never written to the file, so nothing vouches for what it has in their place. */
    for (uint32_t number = range.first; number < range.stop; number++) {
        if (state_of(layer, number) == CHUNK_ZEROS)
            clear(data, range, layer->starts[number], layer->starts[number + 1]);
        else
            chunk_change_state(layer, number, CHUNK_VERIFIED, CHUNK_USED);
    }
    clear(data, range, layer->starts[layer->chunks], layer->size);
    return true;
}

static void count_hits(struct reader *reader, uint32_t count)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    *reader->hits += count;
    pthread_mutex_unlock(&lock);
}

static int pass_to_python(struct reader *reader, struct passed_read read)
{
    return write_all(reader->passed_reads, &read, sizeof read);
}

static int serve_read(struct worker *worker)
{
    struct reader *reader = worker->reader;
    struct fuse_in_header header;
    struct fuse_read_in asked;
    memcpy(&header, worker->buffer, sizeof header);
    memcpy(&asked, worker->buffer + sizeof header, sizeof asked);
    struct served_layer *layer = (struct served_layer *)(uintptr_t)asked.fh;
    struct range range = range_of(layer, &asked);
    size_t size = range.end - range.start;
    struct passed_read read = {header.unique, header.nodeid, range.start, size};

    bool is_first = record(layer, range);
    if (size > worker->capacity || !read_cached(layer, range, worker->buffer))
        return pass_to_python(reader, read);

    /* Once the kernel has the reply, it may release the layer. */
    bool may_fetch_ahead = is_first && has_missing_neighbours(reader, layer, range);
    count_hits(reader, range.stop - range.first);
    struct fuse_out_header reply = {(uint32_t)(sizeof reply + size), 0, header.unique};
    struct iovec parts[] = {{&reply, sizeof reply}, {worker->buffer, size}};
    if (writev(reader->device, parts, COUNT(parts)) < 0 && errno != ENOENT)
        return -errno;
    read.request = 0;
    return may_fetch_ahead ? pass_to_python(reader, read) : 0;
}

static int serve_request(struct worker *worker)
{
    ssize_t size = read(worker->reader->device, worker->buffer, worker->capacity);
    if (size < 0)
        return errno == EINTR || errno == ENOENT ? 0 : -errno; /* ENOENT: it was withdrawn */
    struct fuse_in_header header;
    memcpy(&header, worker->buffer, sizeof header);
    if (header.opcode == FUSE_READ)
        return serve_read(worker);
    if (header.opcode == FUSE_INTERRUPT)
        return 0; /* every request is answered in the end, and libfuse does not know of reads */
    return write_all(worker->reader->libfuse, worker->buffer, (size_t)size);
}

static void *serve_requests(void *argument)
{
    struct worker *worker = argument;
    while (serve_request(worker) == 0)
        continue;
    pass_to_python(worker->reader, (struct passed_read){0});
    return NULL;
}

static void *relay_replies(void *argument)
{
    struct reader *reader = argument;
    char reply[MAX_LIBFUSE_REPLY];
    for (;;) {
        ssize_t size = read(reader->libfuse, reply, sizeof reply);
        if (size < 0 && errno == EINTR)
            continue;
        if (size <= 0 || (write(reader->device, reply, (size_t)size) < 0 && errno != ENOENT))
            break;
    }
    pass_to_python(reader, (struct passed_read){0});
    return NULL;
}

static int start_thread(void *(*run)(void *), void *argument)
{
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int error = pthread_create(&thread, &attributes, run, argument);
    pthread_attr_destroy(&attributes);
    return -error;
}

int reader_start(struct reader *reader, unsigned threads)
{
    size_t capacity = BUFFER_PAGES * (size_t)sysconf(_SC_PAGESIZE);
    PASS(start_thread(relay_replies, reader));
    for (unsigned i = 0; i < threads; i++) {
        struct worker *worker = malloc(sizeof *worker + capacity);
        if (!worker)
            return -ENOMEM;
        worker->reader = reader;
        worker->capacity = capacity;
        PASS(start_thread(serve_requests, worker));
    }
    return 0;
}
