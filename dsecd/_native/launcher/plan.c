#include "plan.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "common/scope.h"

static const struct step_type *find_type(const char *name)
{
    const struct step_type *lists[] = {file_steps, mount_steps, namespace_steps, process_steps, guest_steps};
    for (size_t i = 0; i < COUNT(lists); i++)
        for (const struct step_type *type = lists[i]; type && type->name; type++)
            if (!strcmp(type->name, name))
                return type;
    return NULL;
}

static int parse_argument(union argument *argument, char kind, const char *text)
{
    if (kind == 't') {
        argument->text = text;
        return 0;
    }
    if (kind == 'f' && !strcmp(text, "-")) {
        argument->fd = AT_FDCWD;
        return 0;
    }
    char *end;
    errno = 0;
    uint64_t number = strtoull(text, &end, 0);
    if (*text < '0' || *text > '9' || *end || errno)
        return -EBADMSG;
    if (kind == 'n')
        argument->number = number;
    else if (number >= FIRST_SLOT && number <= LAST_SLOT)
        argument->fd = (int)number;
    else
        return -EBADMSG;
    return 0;
}

int plan_parse(struct plan *plan, const char *data, size_t size)
{
    plan->count = 0;
    if (size == 0 || data[size - 1] != '\0')
        return -EBADMSG;
    const char *end = data + size;
    for (; data < end; plan->count++) {
        if (plan->count == PLAN_MAX_STEPS)
            return -E2BIG;
        struct step *step = &plan->steps[plan->count];
        if (!(step->type = find_type(data)))
            return -EBADMSG;
        data += strlen(data) + 1;
        for (size_t i = 0; step->type->signature[i]; i++) {
            if (data == end)
                return -EBADMSG;
            PASS(parse_argument(&step->arguments[i], step->type->signature[i], data));
            data += strlen(data) + 1;
        }
    }
    return 0;
}

int fill_slot(int slot, int fd)
{
    TRY(fd);
    scoped_fd source = fd;
    TRY(dup3(source, slot, O_CLOEXEC));
    return 0;
}
