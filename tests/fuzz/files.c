/* Fuzzes aether's parsers of /etc/passwd, /etc/group and uploaded trees, inside a chroot. */
#include <assert.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "aether/identity.h"
#include "aether/trees.h"
#include "common/remove_tree.h"
#include "common/scope.h"

static void read_as_accounts(const uint8_t *data, size_t size)
{
    assert(mkdir("/etc", 0755) == 0);
    scoped_fd fd = open("/etc/passwd", O_WRONLY | O_CREAT, 0644);
    assert(write_all(fd, data, size) == 0 && link("/etc/passwd", "/etc/group") == 0);
    char user[600] = "";
    memcpy(user, data, strnlen((const char *)data, size < sizeof user ? size : sizeof user - 1));
    user[strcspn(user, "\n")] = '\0';
    struct identity identity;
    if (*user && identity_find(&identity, user) == 0)
        assert(identity.uid < 1U << 31 && identity.gid < 1U << 31 &&
               identity.group_count <= MAX_GROUPS);
}

static void read_as_tree(const uint8_t *data, size_t size)
{
    struct job job = {.path = "/tree", .input = memfd_create("input", 0), .error_path = -1};
    assert(pwrite(job.input, data, size, 0) == (ssize_t)size);
    tree_unpack(&job);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    scoped_fd root = open("/", O_PATH);
    scoped_fd here = open(".", O_PATH);
    assert(mkdir("memory/jail", 0755) == 0 && chroot("memory/jail") == 0 && chdir("/") == 0);
    read_as_accounts(data, size);
    read_as_tree(data, size);
    assert(fchdir(root) == 0 && chroot(".") == 0 && fchdir(here) == 0);
    assert(remove_tree("memory/jail") == 0);
    return 0;
}
