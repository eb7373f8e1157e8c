/*
 * Brings a guest's memory in from a file as it is touched, by userfaultfd.
 *
 * A page that is missing when its descriptor closes would read as zeros. So the fault loop is a
 * thread of QEMU itself, and if it fails, it ends the whole process with PAGER_FAILED.
 */
#pragma once

#include "memory_file.h"

/* `device` is /dev/userfaultfd. Pages that are there already stay as they are. */
int pager_start(int device, const struct memory_file *base, struct span ram);
