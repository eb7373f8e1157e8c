/*
 * Makes the sockets of 32-bit programs.
 *
 * They ask by `socketcall`, which has its arguments in memory, so the filter cannot see what kind
 * of socket is wanted. A deputy makes it instead, under the same filter, and hands it over.
 */
#pragma once

#include "call.h"

/* Answers a socketcall that stands for `socket` or `socketpair`. */
void socketcall_request(const struct call *call);
