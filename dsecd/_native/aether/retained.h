/*
 * Retained operations, which outlive the request that started them: background processes, sessions
 * and connections.
 */
#pragma once

#include "op.h"

/*
 * Retain an operation. If too many are retained already, fail it and return false. `argv` is shown
 * in listings, and NULL leaves the operation out of them.
 */
bool retained_add(struct op *op, const char **argv, uint32_t flags);

/*
 * Record that the result has been handed out, or that nobody wants it. Once such an operation is
 * done, it may be dropped in favour of newer ones.
 */
void retained_mark_collected(struct op *op);

/* Stop retaining the operation. That ends it, unless its first handle still holds it. */
void retained_forget(struct op *op);

/* Answer a LIST frame. */
void retained_list(const uint8_t id[AETHER_ID_SIZE]);
