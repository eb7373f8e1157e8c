/* Reads fields with bounds checks. Strings and bytes point into the payload, and are not copied. */
#include "fields.h"

#include <string.h>

#include "common/protocol.h"
#include "loop.h"

static const uint8_t nothing[AETHER_ID_SIZE];

static const uint8_t *take(struct fields *fields, size_t size)
{
    if (fields->bad || size > fields->left) {
        fields->bad = true;
        return nothing;
    }
    const uint8_t *taken = fields->next;
    fields->next += size;
    fields->left -= size;
    return taken;
}

uint32_t take_u32(struct fields *fields)
{
    uint32_t value;
    memcpy(&value, take(fields, sizeof value), sizeof value);
    return value;
}

uint64_t take_u64(struct fields *fields)
{
    uint64_t value;
    memcpy(&value, take(fields, sizeof value), sizeof value);
    return value;
}

const uint8_t *take_id(struct fields *fields)
{
    return take(fields, AETHER_ID_SIZE);
}

struct bytes take_bytes(struct fields *fields)
{
    size_t size = take_u32(fields);
    const uint8_t *data = take(fields, size);
    return (struct bytes){data, fields->bad ? 0 : size};
}

const char *take_text(struct fields *fields)
{
    struct bytes text = take_bytes(fields);
    if (text.size && memchr(text.data, 0, text.size) == text.data + text.size - 1)
        return (const char *)text.data;
    fields->bad = true;
    return "";
}

const char **take_texts(struct fields *fields)
{
    struct bytes all = take_bytes(fields);
    if (all.size && all.data[all.size - 1]) {
        fields->bad = true;
        all.size = 0;
    }
    size_t count = 0;
    for (size_t i = 0; i < all.size; i++)
        count += !all.data[i];

    const char **texts = reallocate(NULL, (count + 3) * sizeof *texts);
    const char *next = (const char *)all.data;
    for (size_t i = 1; i <= count; i++) {
        texts[i] = next;
        next += strlen(next) + 1;
    }
    texts[0] = texts[count + 1] = texts[count + 2] = NULL;
    return texts;
}
