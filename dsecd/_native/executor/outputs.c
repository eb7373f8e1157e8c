/* The two reader threads, which last as long as the executor and are woken for each run. */
#include "outputs.h"

#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <time.h>

#include "common/keyed.h"
#include "common/scope.h"

#define PIECE_SIZE (64 << 10)
#define STACK_SIZE (256 << 10)
/*
 * Reading stops this many pieces after it was asked to, since the fork server's own outputs stay
 * open and it may go on writing.
 */
#define MAX_LAST_PIECES 1024
#define FINISH_TIMEOUT_S 60

/*
 * A reader's fields belong to its thread from `begun` to `ended`, and otherwise to the main thread.
 */
static struct reader {
    sem_t begun, ended;
    int pipe, status;
    struct output output;
} readers[OUTPUT_COUNT];

static uint64_t head_size, tail_size;
static int stop; /* an eventfd that asks the readers to finish before their pipes end */

/* Drop what lies between the head and the tail. */
static void trim(struct output *output)
{
    if (output->size > head_size + tail_size) {
        memmove(output->data + head_size, output->data + output->size - tail_size, tail_size);
        output->size = head_size + tail_size;
    }
}

static int read_piece(int pipe, struct output *output)
{
    size_t max_size = head_size + 2 * tail_size + 2 * PIECE_SIZE;
    if (output->size + PIECE_SIZE > max_size)
        trim(output);
    if (output->size + PIECE_SIZE > output->capacity) {
        output->capacity = MIN(max_size, 2 * output->size + PIECE_SIZE);
        if (!(output->data = realloc(output->data, output->capacity)))
            return -ENOMEM;
    }
    /* This finds nothing if the program has opened the pipe for reading, and has been quicker. */
    ssize_t size = read(pipe, output->data + output->size, PIECE_SIZE);
    if (size > 0) {
        output->size += (size_t)size;
        output->total += (size_t)size;
    }
    return 0;
}

static int read_to_end(int pipe, struct output *output)
{
    for (int last_pieces = 0; last_pieces < MAX_LAST_PIECES;) {
        /* poll checks these in order, so whatever was written before the stop is seen with it. */
        struct pollfd watched[] = {{stop, POLLIN, 0}, {pipe, POLLIN, 0}};
        TRY(poll(watched, COUNT(watched), -1));
        /* The kernel can report a pipe's end without its last bytes, so it is read in any case. */
        uint64_t before = output->total;
        PASS(read_piece(pipe, output));
        if (!(watched[1].revents & POLLIN) && output->total == before)
            break;
        last_pieces += watched[0].revents != 0;
    }
    trim(output);
    return 0;
}

static void *serve(void *argument)
{
    struct reader *reader = argument;
    /* A pipe stays open until the next run begins, so that the main thread can poll it. */
    for (int last_pipe = -1; sem_wait(&reader->begun) == 0;) {
        close_fd(&last_pipe);
        last_pipe = reader->pipe;
        reader->status = read_to_end(reader->pipe, &reader->output);
        sem_post(&reader->ended);
    }
    return NULL;
}

int outputs_init(void)
{
    TRY(stop = eventfd(0, EFD_CLOEXEC));
    pthread_attr_t attributes;
    PASS(-pthread_attr_init(&attributes));
    PASS(-pthread_attr_setstacksize(&attributes, STACK_SIZE));
    for (struct reader *reader = readers; reader < readers + OUTPUT_COUNT; reader++) {
        TRY(sem_init(&reader->begun, 0, 0));
        TRY(sem_init(&reader->ended, 0, 0));
        PASS(-pthread_create(&(pthread_t){0}, &attributes, serve, reader));
    }
    pthread_attr_destroy(&attributes);
    /*
     * A thread can enter a mount namespace only if it shares its root and directory with no other.
     */
    TRY(keyed_call(SYS_unshare, CLONE_FS));
    return 0;
}

void outputs_begin(const int pipes[OUTPUT_COUNT], uint64_t head, uint64_t tail)
{
    head_size = head;
    tail_size = tail;
    for (size_t index = 0; index < OUTPUT_COUNT; index++) {
        readers[index].pipe = pipes[index];
        readers[index].output = (struct output){0};
        sem_post(&readers[index].begun);
    }
}

bool outputs_have_writer(void)
{
    struct pollfd pipes[OUTPUT_COUNT] = {{readers[0].pipe, 0, 0}, {readers[1].pipe, 0, 0}};
    return poll(pipes, OUTPUT_COUNT, 0) != OUTPUT_COUNT; /* only POLLHUP can be reported */
}

int outputs_finish(struct output outputs[OUTPUT_COUNT])
{
    struct timespec deadline;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    deadline.tv_sec += FINISH_TIMEOUT_S;
    TRY(eventfd_write(stop, 1));
    for (size_t index = 0; index < OUTPUT_COUNT; index++) {
        TRY(sem_clockwait(&readers[index].ended, CLOCK_MONOTONIC, &deadline));
        PASS(readers[index].status);
        outputs[index] = readers[index].output;
    }
    TRY(eventfd_read(stop, &(eventfd_t){0}));
    return 0;
}
