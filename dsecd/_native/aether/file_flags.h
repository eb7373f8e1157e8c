/*
 * Makes the ioctls of lsattr and chattr on the sandbox's behalf.
 *
 * An overlay passes a change of flags to the host's file system with the rights of whoever mounted
 * it, and some flags make that file system rewrite a file's block map or flush its journal. The
 * flags are in the caller's memory, where a seccomp filter cannot see them. So aether sets them,
 * and sets only harmless ones.
 */
#pragma once

#include "call.h"

/* Answer an ioctl that is FS_IOC_GETFLAGS or FS_IOC_SETFLAGS. */
void file_flags_request(const struct call *call);
