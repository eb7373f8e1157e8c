/* Fuzzes the launcher's parser of plans. No action is run. */
#include <assert.h>
#include <string.h>

#include "launcher/plan.h"

const struct action_type own_actions[] = {{0}};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct plan plan;
    if (plan_parse(&plan, (const char *)data, size) < 0)
        return 0;
    for (size_t i = 0; i < plan.count; i++) {
        const struct action *action = &plan.actions[i];
        for (size_t j = 0; action->type->signature[j]; j++) {
            const union argument *argument = &action->arguments[j];
            if (action->type->signature[j] == 't')
                assert(argument->text + strlen(argument->text) < (const char *)data + size);
            if (action->type->signature[j] == 's')
                assert(argument->fd >= FIRST_FIXED_FD && argument->fd <= LAST_FIXED_FD);
        }
    }
    return 0;
}
