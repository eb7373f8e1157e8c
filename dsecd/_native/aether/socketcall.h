/*
 * Makes the sockets of 32-bit programs.
 *
 * They ask by `socketcall`, which has its arguments in memory, so the seccomp filter cannot see
 * what kind of socket is wanted. A proxy process makes the socket instead, with the 64-bit call and
 * under the same filter, and hands it over.
 */
#pragma once

#include "call.h"

/* Answer a socketcall that stands for `socket` or `socketpair`. */
void socketcall_request(const struct call *call);
