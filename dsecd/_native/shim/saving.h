/*
 * Saves the memory of a guest that has been stopped.
 *
 * Each connection to the listener brings an empty file and one byte, which is 1 for a whole file
 * and 0 for the changes to the base. The answer is an int32 errno.
 */
#pragma once

#include "memory_file.h"

int saving_start(int listener, const struct memory_file *base, struct span ram);
