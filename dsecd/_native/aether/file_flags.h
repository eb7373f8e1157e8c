/*
 * Makes the calls of lsattr and chattr in the sandbox's stead.
 *
 * An overlay passes a change of flags to the host's file system with the rights of whoever mounted
 * it, and some flags make that rewrite a file's map or flush the journal. The flags are in the
 * caller's memory, where a filter cannot see them. So aether sets them, and only harmless ones.
 */
#pragma once

#include "call.h"

/* Answers an ioctl that is FS_IOC_GETFLAGS or FS_IOC_SETFLAGS. */
void file_flags_request(const struct call *call);
