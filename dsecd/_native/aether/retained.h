/* Operations that outlive the request that started them: processes, sessions and connections. */
#pragma once

#include "op.h"

/* `argv` is for listings, and NULL leaves it out of them. Fails the operation if too many are kept. */
bool retained_add(struct op *op, const char **argv, uint32_t flags);

/* Its result has been handed out, or nobody wants it. Once it is done, it may go to make room for others. */
void retained_mark_collected(struct op *op);

/* Ends the operation, unless its first handle still holds it. */
void retained_forget(struct op *op);

/* Answers a LIST frame. */
void retained_list(const uint8_t id[AETHER_ID_SIZE]);
