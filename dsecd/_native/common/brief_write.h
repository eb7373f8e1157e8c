/* Writing to a control file with a time limit on the kernel's work. */
#pragma once

/*
 * Write `text` to a control file, and interrupt the write after `milliseconds`, which gives -EINTR.
 * The interruption is a signal, so this function takes over SIGRTMAX.
 */
int brief_write(const char *path, const char *text, unsigned milliseconds);
