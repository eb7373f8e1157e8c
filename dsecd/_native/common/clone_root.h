/* Reaching the root file system of another mount namespace. */
#pragma once

/*
 * Return a descriptor of a detached copy of the namespace's root mount, without the mounts below
 * it, or a negative errno.
 */
int clone_root(int mount_namespace);
