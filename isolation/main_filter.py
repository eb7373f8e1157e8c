"""The rules of the system call filter that every sandbox inherits from its launcher."""

import errno
import mmap
import resource
import socket
import termios
from collections.abc import Iterator

from dsec.isolation import syscalls, watch_filter
from dsec.isolation.filter_rules import (
    ALLOW,
    EQ,
    ERRNO,
    GT,
    MASKED_EQ,
    NAMESPACES,
    NE,
    NOTIFY,
    Condition,
    Rule,
    only,
    outside,
)

_NEW_LISTENER = 8
_IP_PROTOCOLS = (
    0,
    socket.IPPROTO_ICMP,
    socket.IPPROTO_TCP,
    socket.IPPROTO_UDP,
    socket.IPPROTO_ICMPV6,
)
_NETLINK_PROTOCOLS = (socket.NETLINK_ROUTE, 4)  # and SOCK_DIAG, which `ss` uses
_PR_SCHED_CORE, _PR_SET_MEMORY_MERGE = 62, 67
_PERSONALITIES = (0, 0x8, 0x20000, 0x20008, 0x40000, 0xFFFFFFFF)  # 0x40000 is for debuggers

# An ioctl's second byte names its family. Those of sockets and terminals pass, less the one that
# loads line disciplines. Others reach deep into file systems and drivers, so only these do:
# FS_IOC_GETFLAGS, FS_IOC_FIEMAP and FICLONE.
_SOCKET_IOCTLS, _TERMINAL_IOCTLS = 0x8900, 0x5400
_FILE_IOCTLS = (syscalls.GET_FILE_FLAGS, 0x660B, 0x9409)
_LISTENER_IOCTLS = range(0x2100, 0x2104)  # for aether, which alone has one

_NVIDIA_IOCTLS = (0x4600, 0)  # the driver's, and those of its unified memory
_QEMU_IOCTLS = (0xAE00, 0xAA00)  # KVM's and userfaultfd's


def rules(secret: int, *, has_gpu: bool, runs_qemu: bool) -> Iterator[Rule]:
    """Yield the main filter's rules. Any call that none of them matches fails with ENOSYS.

    `secret` is the key that `_native/common/keyed.h` explains.
    """
    for name in syscalls.ALLOWED:
        yield name, ALLOW, []
    for name in syscalls.FORBIDDEN:
        yield name, ERRNO | errno.EPERM, []

    for name in syscalls.KEYED:
        yield name, ALLOW, [(5, EQ, secret, 0)]
    yield "clone", ALLOW, [(0, MASKED_EQ, sum(NAMESPACES), 0)]
    yield from _namespace_rules(secret)
    yield from watch_filter.refused(secret)
    yield from _file_flag_rules(secret)
    # `sync` and `syncfs` would flush the host's disks, and no signal could end that. A sandbox's
    # own files last only as long as the host runs, so there is nothing to flush.
    yield from ((name, ERRNO | 0, []) for name in ("sync", "syncfs"))

    # A listener of the sandbox's own could approve the calls that aether is to refuse.
    with_listener = (1, MASKED_EQ, _NEW_LISTENER, _NEW_LISTENER)
    yield "seccomp", ALLOW, [(1, MASKED_EQ, _NEW_LISTENER, 0)]
    yield "seccomp", ALLOW, [with_listener, (5, EQ, secret, 0)]
    yield "seccomp", ERRNO | errno.EINVAL, [with_listener, (5, NE, secret, 0)]

    for value in _PERSONALITIES:
        yield "personality", ALLOW, [(0, MASKED_EQ, 0xFFFFFFFF, value)]

    yield from _sharing_rules(secret)
    yield from _core_limit_rules()
    yield from _socket_rules()

    yield from _ioctl_rules(has_gpu=has_gpu, runs_qemu=runs_qemu)


def _ioctl_rules(*, has_gpu: bool, runs_qemu: bool) -> Iterator[Rule]:
    """Allow the harmless ioctls, and fail all others that aether does not handle with ENOTTY."""
    passed = [
        (0xFF00, _SOCKET_IOCTLS),
        *outside([(0xFFFF, termios.TIOCSETD)], 8, _TERMINAL_IOCTLS),
    ]
    passed += [(0xFFFF, number) for number in (*_FILE_IOCTLS, *_LISTENER_IOCTLS)]
    if has_gpu:
        passed += [(0xFF00, family) for family in _NVIDIA_IOCTLS]
    if runs_qemu:
        passed += [(0xFF00, family) for family in _QEMU_IOCTLS]
    for mask, value in passed:
        yield "ioctl", ALLOW, [(1, MASKED_EQ, mask, value)]
    watched = [(0xFFFF, n) for n in (*syscalls.DANGEROUS_IOCTLS, syscalls.SET_FILE_FLAGS)]
    for mask, value in outside(passed + watched, 16):
        yield "ioctl", ERRNO | errno.ENOTTY, [(1, MASKED_EQ, mask, value)]


def _namespace_rules(secret: int) -> Iterator[Rule]:
    """Refuse new namespaces with no event, since Chromium, Bazel and bubblewrap all try them."""
    refused = ERRNO | errno.EPERM
    yield "unshare", refused, [(5, NE, secret, 0)]
    for flag in NAMESPACES:
        yield "clone", refused, [(0, MASKED_EQ, flag, flag)]


def _file_flag_rules(secret: int) -> Iterator[Rule]:
    """Let only aether set a file's flags. `_native/aether/file_flags.h` says why."""
    is_change = (1, MASKED_EQ, 0xFFFF, syscalls.SET_FILE_FLAGS)
    yield "ioctl", ALLOW, [is_change, (5, EQ, secret, 0)]
    yield "ioctl", NOTIFY, [is_change, (5, NE, secret, 0)]


def _sharing_rules(secret: int) -> Iterator[Rule]:
    """Keep a sandbox from joining KSM, or claiming a core's sibling threads, by itself."""
    refused = ERRNO | errno.EINVAL  # as from a kernel that lacks these
    for name, argument, numbers in (
        ("prctl", 0, (_PR_SCHED_CORE, _PR_SET_MEMORY_MERGE)),
        ("madvise", 2, (mmap.MADV_MERGEABLE,)),
    ):
        for mask, value in outside([(0xFFFF, number) for number in numbers], 8):
            yield name, ALLOW, [(argument, MASKED_EQ, mask & 0xFF, value)]
        for number in numbers:
            matches = (argument, MASKED_EQ, 0xFF, number)
            yield name, ALLOW, [matches, (5, EQ, secret, 0)]
            yield name, refused, [matches, (5, NE, secret, 0)]


def _core_limit_rules() -> Iterator[Rule]:
    """Keep the core limit at the value that `core_dumps.py` explains.

    Many programs set it to 0 when they start, and some give up if that fails. So a change seems to
    succeed, and does nothing. A filter cannot write to memory, so a call that also asks for the old
    value has to fail.
    """
    ignored = ERRNO | 0
    for name, argument in (("setrlimit", 0), ("prlimit64", 1)):
        for mask, value in outside([(0xFFFF, resource.RLIMIT_CORE)], 8):
            yield name, ALLOW, [(argument, MASKED_EQ, mask & 0xFF, value)]
    yield "setrlimit", ignored, [(0, MASKED_EQ, 0xFF, resource.RLIMIT_CORE)]
    of_core = (1, MASKED_EQ, 0xFF, resource.RLIMIT_CORE)
    with_new_value = (2, NE, 0, 0)
    yield "prlimit64", ALLOW, [of_core, (2, EQ, 0, 0)]
    yield "prlimit64", ignored, [of_core, with_new_value, (3, EQ, 0, 0)]
    yield "prlimit64", ERRNO | errno.EPERM, [of_core, with_new_value, (3, NE, 0, 0)]


def _socket_rules() -> Iterator[Rule]:
    """Allow only the common kinds of socket. A rarer one would have the host load a module."""

    def protocols(when: list[Condition], numbers: tuple[int, ...]) -> Iterator[Rule]:
        return only("socket", when, 2, [(0xFFFF, n) for n in numbers], errno.EPROTONOSUPPORT)

    yield "socketpair", ALLOW, [(0, EQ, socket.AF_UNIX, 0)]
    yield "socket", ERRNO | errno.EAFNOSUPPORT, [(0, GT, socket.AF_PACKET, 0)]
    for family in range(socket.AF_NETLINK + 1):
        of_family = (0, EQ, family, 0)
        if family == socket.AF_UNIX:
            yield "socket", ALLOW, [of_family]
        elif family == socket.AF_NETLINK:
            yield from protocols([of_family], _NETLINK_PROTOCOLS)
        elif family not in (socket.AF_INET, socket.AF_INET6):
            yield "socket", ERRNO | errno.EAFNOSUPPORT, [of_family]
        else:
            for kind in range(16):
                when = [of_family, (1, MASKED_EQ, 0xF, kind)]
                if kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
                    yield from protocols(when, _IP_PROTOCOLS)
                elif kind != socket.SOCK_RAW:  # which the watch filter's rules refuse
                    yield "socket", ERRNO | errno.ESOCKTNOSUPPORT, when


def chown_rules() -> Iterator[Rule]:
    """Make a chown to an id that no sandbox has, from 2**31 on, seem to succeed and do nothing.

    Otherwise root could not unpack an archive with such an owner. These rules are a filter of their
    own, which lets all else pass. An id of all ones stands for no change.
    """
    calls = {"chown": 1, "lchown": 1, "fchown": 1, "fchownat": 2}
    calls |= {"chown32": 1, "lchown32": 1, "fchown32": 1}
    for name, owner in calls.items():
        for argument in (owner, owner + 1):
            for clear_bit in range(31):
                yield name, ERRNO | 0, [(argument, MASKED_EQ, 1 << 31 | 1 << clear_bit, 1 << 31)]
