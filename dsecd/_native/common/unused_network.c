/* The header explains why this shows that a namespace is unused. */
#include "unused_network.h"

#include <fcntl.h>
#include <linux/bpf.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "scope.h"

#define NAMESPACE_COOKIE 71 /* SO_NETNS_COOKIE */

static int bpf(int command, union bpf_attr *attributes)
{
    long result = syscall(SYS_bpf, command, attributes, sizeof *attributes);
    return result < 0 ? -errno : (int)result;
}

/* The kernel requires that all of the union which a command does not use be zero. */
static union bpf_attr no_attributes(void)
{
    union bpf_attr attributes;
    memset(&attributes, 0, sizeof attributes);
    return attributes;
}

int unused_network_map(unsigned capacity)
{
    union bpf_attr map = no_attributes();
    map.map_type = BPF_MAP_TYPE_HASH;
    map.key_size = sizeof(uint64_t);
    map.value_size = 1;
    map.max_entries = capacity;
    map.map_flags = BPF_F_NO_PREALLOC;
    return bpf(BPF_MAP_CREATE, &map);
}

int unused_network_watch(int map, int cgroup)
{
    const struct bpf_insn instructions[] = {
        /* Put the cookie of the new socket's namespace on the stack. */
        {.code = BPF_JMP | BPF_CALL, .imm = BPF_FUNC_get_netns_cookie},
        {.code = BPF_STX | BPF_MEM | BPF_DW, .dst_reg = BPF_REG_10, .off = -8},
        /* Delete that key. Loading the map takes two instructions. */
        {.code = BPF_LD | BPF_IMM | BPF_DW, .dst_reg = BPF_REG_1, .src_reg = BPF_PSEUDO_MAP_FD,
         .imm = map},
        {0},
        {.code = BPF_ALU64 | BPF_MOV | BPF_X, .dst_reg = BPF_REG_2, .src_reg = BPF_REG_10},
        {.code = BPF_ALU64 | BPF_ADD | BPF_K, .dst_reg = BPF_REG_2, .imm = -8},
        {.code = BPF_JMP | BPF_CALL, .imm = BPF_FUNC_map_delete_elem},
        /* Allow the socket. */
        {.code = BPF_ALU64 | BPF_MOV | BPF_K, .dst_reg = BPF_REG_0, .imm = 1},
        {.code = BPF_JMP | BPF_EXIT},
    };
    union bpf_attr load = no_attributes();
    load.prog_type = BPF_PROG_TYPE_CGROUP_SOCK;
    load.expected_attach_type = BPF_CGROUP_INET_SOCK_CREATE;
    load.insns = (uintptr_t)instructions;
    load.insn_cnt = COUNT(instructions);
    load.license = (uintptr_t)"";
    int loaded = bpf(BPF_PROG_LOAD, &load);
    PASS(loaded);
    scoped_fd program = loaded;

    union bpf_attr link = no_attributes();
    link.link_create.prog_fd = (unsigned)program;
    link.link_create.target_fd = (unsigned)cgroup;
    link.link_create.attach_type = BPF_CGROUP_INET_SOCK_CREATE;
    return bpf(BPF_LINK_CREATE, &link);
}

static int on_entry(int command, int map, const uint64_t *cookie)
{
    char value = 0;
    union bpf_attr entry = no_attributes();
    entry.map_fd = (unsigned)map;
    entry.key = (uintptr_t)cookie;
    entry.value = command == BPF_MAP_DELETE_ELEM ? 0 : (uintptr_t)&value;
    return bpf(command, &entry);
}

/* Call `open_one` with this thread in a namespace, and return the descriptor that it opens. */
static int open_inside(int namespace, int (*open_one)(void))
{
    scoped_fd home = open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC);
    TRY(home);
    TRY(setns(namespace, CLONE_NEWNET));
    int fd = open_one();
    int result = fd < 0 ? -errno : fd;
    if (setns(home, CLONE_NEWNET) < 0)
        abort(); /* the thread would go on to other work in the wrong namespace */
    return result;
}

static int open_socket(void)
{
    return socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
}

static int open_unix_sockets(void)
{
    return open("/proc/thread-self/net/unix", O_RDONLY | O_CLOEXEC);
}

int unused_network_add(int map, int namespace, uint64_t *cookie)
{
    int opened = open_inside(namespace, open_socket);
    PASS(opened);
    scoped_fd probe = opened;
    TRY(getsockopt(probe, SOL_SOCKET, NAMESPACE_COOKIE, cookie, &(socklen_t){sizeof *cookie}));
    return on_entry(BPF_MAP_UPDATE_ELEM, map, cookie);
}

int unused_network_check(int map, int namespace, uint64_t cookie)
{
    PASS(on_entry(BPF_MAP_LOOKUP_ELEM, map, &cookie));
    /*
     * A socket outlasts its processes only in flight on a Unix socket, which is then listed here,
     * below one line of headings. The count of all sockets would not do: it includes a closed
     * netlink socket, such as the one that made the namespace's link, for an RCU grace period.
     */
    int opened = open_inside(namespace, open_unix_sockets);
    PASS(opened);
    scoped_fd listing = opened;
    char start[256] = "";
    TRY(read(listing, start, sizeof start - 1));
    const char *end_of_headings = strchr(start, '\n');
    return end_of_headings && !end_of_headings[1];
}

void unused_network_remove(int map, uint64_t cookie)
{
    on_entry(BPF_MAP_DELETE_ELEM, map, &cookie);
}
