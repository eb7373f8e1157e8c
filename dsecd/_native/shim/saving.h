/*
 * Writes the memory of a guest that has been stopped. Each connection brings one byte, which is 1
 * for a whole file and 0 for the changes to the base, and an empty file. It gets an int32 errno.
 */
#pragma once

#include "memory_file.h"

int saving_start(int listener, const struct memory_file *base, struct span ram);
