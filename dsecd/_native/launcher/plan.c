/* Parses a whole plan before any of it runs, and checks each argument against its signature. */
#include "plan.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "common/scope.h"

static const struct action_type *find_type(const char *name)
{
    const struct action_type *lists[] = {file_actions, mount_actions, namespace_actions,
                                         process_actions, own_actions};
    for (size_t i = 0; i < COUNT(lists); i++)
        for (const struct action_type *type = lists[i]; type->name; type++)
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
    else if (number >= FIRST_FIXED_FD && number <= LAST_FIXED_FD)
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
        if (plan->count == PLAN_MAX_ACTIONS)
            return -E2BIG;
        struct action *action = &plan->actions[plan->count];
        if (!(action->type = find_type(data)))
            return -EBADMSG;
        data += strlen(data) + 1;
        for (size_t i = 0; action->type->signature[i]; i++) {
            if (data == end)
                return -EBADMSG;
            PASS(parse_argument(&action->arguments[i], action->type->signature[i], data));
            data += strlen(data) + 1;
        }
    }
    return 0;
}

int move_fd(int fixed_fd, int fd)
{
    TRY(fd);
    scoped_fd source = fd;
    TRY(dup3(source, fixed_fd, O_CLOEXEC));
    return 0;
}
