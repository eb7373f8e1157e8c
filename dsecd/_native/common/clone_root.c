/* Copies another mount namespace's root with open_tree(2). */
#include "clone_root.h"

#include <fcntl.h>
#include <linux/mount.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>

#include "scope.h"

/*
 * Enter the namespace and copy its root. setns(2) refuses a thread that shares its root and working
 * directory with others, so those are unshared first.
 */
static int enter_and_clone(int mount_namespace)
{
    TRY(unshare(CLONE_FS));
    TRY(setns(mount_namespace, CLONE_NEWNS));
    long fd = syscall(SYS_open_tree, AT_FDCWD, "/", OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC);
    TRY(fd);
    return (int)fd;
}

static void *visit(void *argument)
{
    int *fd = argument;
    *fd = enter_and_clone(*fd);
    return NULL;
}

/*
 * A mount can be copied only from within its namespace, so a new thread enters it and ends there.
 */
int clone_root(int mount_namespace)
{
    pthread_t thread;
    int fd = mount_namespace;
    PASS(-pthread_create(&thread, NULL, visit, &fd));
    pthread_join(thread, NULL);
    return fd;
}
