/* Reads the channel through one buffer, with blocking calls. */
#include "input.h"

#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

#include "common/scope.h"
#include "messages.h"

int channel = -1;

static char buffer[128 << 10];
static size_t start, end;

/* Refill the buffer if it is empty, and return how much of `wanted` is ready at `start`. */
static ssize_t fill(uint64_t wanted)
{
    if (start == end) {
        ssize_t size = read(channel, buffer, sizeof buffer);
        if (size <= 0)
            return -EPIPE;
        start = 0;
        end = (size_t)size;
    }
    return (ssize_t)MIN(wanted, end - start);
}

int input_take(void *data, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t ready = fill(size - done);
        PASS((int)ready);
        memcpy((char *)data + done, buffer + start, (size_t)ready);
        start += (size_t)ready;
        done += (size_t)ready;
    }
    return 0;
}

int input_copy(int fd, uint64_t size)
{
    while (size) {
        ssize_t ready = fill(size);
        PASS((int)ready);
        PASS(write_all(fd, buffer + start, (size_t)ready));
        start += (size_t)ready;
        size -= (size_t)ready;
    }
    return 0;
}

int words_split(struct words *words)
{
    if (words->size && words->text[words->size - 1])
        return -EBADMSG;
    size_t count = 0;
    for (size_t i = 0; i < words->size; i++)
        count += !words->text[i];
    if (!(words->list = calloc(count + 1, sizeof *words->list)))
        return -ENOMEM;
    for (size_t i = 0, at = 0; i < count; at += strlen(words->text + at) + 1)
        words->list[i++] = words->text + at;
    return 0;
}

int input_take_words(struct words *words, size_t size)
{
    if (size > EXECUTOR_MAX_WORDS_SIZE || !(words->text = malloc(size + 1)))
        return -E2BIG;
    PASS(input_take(words->text, words->size = size));
    return words_split(words);
}

void words_free(struct words *words)
{
    free(words->text);
    free(words->list);
}

int input_take_file(int directory)
{
    struct executor_file file;
    char name[PATH_MAX + 1] = {0};
    PASS(input_take(&file, sizeof file));
    if (file.name_size > PATH_MAX)
        return -ENAMETOOLONG;
    PASS(input_take(name, file.name_size));
    for (char *slash = name; (slash = strchr(slash, '/')); *slash++ = '/') {
        *slash = '\0';
        if (mkdirat(directory, name, 0755) < 0 && errno != EEXIST)
            return -errno;
    }
    scoped_fd fd = openat(directory, name, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, file.mode);
    TRY(fd);
    return input_copy(fd, file.size);
}
