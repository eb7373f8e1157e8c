#pragma once

/* A detached copy of a mount namespace's root, without the mounts below it; or a negative errno. */
int clone_root(int mount_namespace);
