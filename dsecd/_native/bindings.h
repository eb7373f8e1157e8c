/* What the cffi module is compiled against. bindings.cdef lists the part that Python sees. */
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <linux/kcmp.h>
#include <linux/loop.h>
#include <malloc.h>
#include <sched.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/swap.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "common/brief_write.h"
#include "common/clone_root.h"
#include "common/directory_state.h"
#include "common/protocol.h"
#include "common/pump.h"
#include "common/starvation.h"
#include "common/quota.h"
#include "common/remove_tree.h"
#include "common/tree_size.h"
#include "common/unused_network.h"
#include "guest/changes.h"
#include "guest/packets.h"
#include "executor/messages.h"
#include "launcher/plan.h"
#include "reader/reader.h"
#include "shim/handover.h"

typedef struct {
    unsigned arg;
    int op;
    uint64_t datum_a, datum_b;
} scmp_arg_cmp;

static int control_process(int option, unsigned long a, unsigned long b, unsigned long c)
{
    return prctl(option, a, b, c, 0UL);
}

/* Return whether two threads share one table of descriptors, or false if the kernel cannot tell. */
static bool share_descriptors(int thread, int other_thread)
{
    return syscall(SYS_kcmp, thread, other_thread, KCMP_FILES, 0, 0) == 0;
}

static long advise_process(int pidfd, uintptr_t start, size_t size, int advice)
{
    return syscall(SYS_process_madvise, pidfd, &(struct iovec){(void *)start, size}, 1, advice, 0);
}
