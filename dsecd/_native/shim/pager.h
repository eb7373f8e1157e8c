/*
 * Brings a guest's memory in from a file as it is touched, by userfaultfd(2).
 *
 * A page that is still missing when the userfaultfd closes would read as zeros. So the fault loop
 * is a thread of QEMU itself, and if it fails, it ends the whole process with PAGER_FAILED.
 */
#pragma once

#include "memory_file.h"

/*
 * Start the pager's thread. `device` is /dev/userfaultfd. Pages that are present already stay as
 * they are.
 */
int pager_start(int device, const struct memory_file *base, struct span ram);
