"""Compiles the system call filter, once, with the host's libseccomp."""

import errno
import functools
import mmap
import os
import resource
import socket
import termios
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from dsec.dsecd._native import ffi, lib
from dsec.isolation import lane_filter, syscalls
from dsec.isolation.filter_rules import (
    ALLOW,
    EQ,
    ERRNO,
    GT,
    KILL_PROCESS,
    MASKED_EQ,
    NAMESPACES,
    NE,
    NOTIFY,
    Condition,
    Rule,
    only,
    outside,
)
from libdsec.errors import Unsupported

KEY_SIZE = 8

_NEW_LISTENER = 8
_ATTRIBUTE_BAD_ARCH, _ATTRIBUTE_OPTIMIZE, _BINARY_TREE = 2, 8, 2
_FUNCTIONS = {
    "init": "void *(*)(uint32_t)",
    "release": "void (*)(void *)",
    "attr_set": "int (*)(void *, int, uint32_t)",
    "syscall_resolve_name": "int (*)(const char *)",
    "rule_add_array": "int (*)(void *, uint32_t, int, unsigned, const scmp_arg_cmp *)",
    "export_bpf": "int (*)(void *, int)",
}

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
_FILE_IOCTLS = (0x6601, 0x660B, 0x9409)
_LISTENER_IOCTLS = (0x2100, 0x2101)  # for aether, which alone has one

_NVIDIA_IOCTLS = (0x4600, 0)  # the driver's, and those of its unified memory
_QEMU_IOCTLS = (0xAE00, 0xAA00)  # KVM's and userfaultfd's

_FALLOCATE_MODES_THAT_TAKE_NO_SPACE = 0x02 | 0x08 | 0x20  # punch a hole, collapse, and insert
_SMALL_ALLOCATION = 64 << 10
"""Allocations up to this size take space little faster than writes do."""


class Variant(NamedTuple):
    is_lane: bool = False
    has_gpu: bool = False
    runs_qemu: bool = False


def rules(key: bytes, has_gpu: bool = False, runs_qemu: bool = False) -> Iterator[Rule]:
    for name in syscalls.ALLOWED:
        yield name, ALLOW, []
    for name in syscalls.FORBIDDEN:
        yield name, ERRNO | errno.EPERM, []

    secret = int.from_bytes(key, "little")
    for name in syscalls.KEYED:
        yield name, ALLOW, [(5, EQ, secret, 0)]
    yield "clone", ALLOW, [(0, MASKED_EQ, sum(NAMESPACES), 0)]
    yield from _watched_rules(secret)

    # A listener of the sandbox's own could let those calls go ahead.
    with_listener = (1, MASKED_EQ, _NEW_LISTENER, _NEW_LISTENER)
    yield "seccomp", ALLOW, [(1, MASKED_EQ, _NEW_LISTENER, 0)]
    yield "seccomp", ALLOW, [with_listener, (5, EQ, secret, 0)]
    yield "seccomp", ERRNO | errno.EINVAL, [with_listener, (5, NE, secret, 0)]

    for value in _PERSONALITIES:
        yield "personality", ALLOW, [(0, MASKED_EQ, 0xFFFFFFFF, value)]

    yield from _splice_rules()
    yield from _sharing_rules(secret)
    yield from _core_limit_rules()
    yield from _socket_rules()

    passed = [
        (0xFF00, _SOCKET_IOCTLS),
        *outside([(0xFFFF, termios.TIOCSETD)], 8, _TERMINAL_IOCTLS),
    ]
    passed += [(0xFFFF, number) for number in (*_FILE_IOCTLS, *_LISTENER_IOCTLS)]
    passed += [(0xFF00, family) for family in _NVIDIA_IOCTLS if has_gpu]
    passed += [(0xFF00, family) for family in _QEMU_IOCTLS if runs_qemu]
    for mask, value in passed:
        yield "ioctl", ALLOW, [(1, MASKED_EQ, mask, value)]
    for mask, value in outside(passed + [(0xFFFF, n) for n in syscalls.DANGEROUS_IOCTLS], 16):
        yield "ioctl", ERRNO | errno.ENOTTY, [(1, MASKED_EQ, mask, value)]


def _watched_rules(secret: int) -> Iterator[Rule]:
    """Both filters have these. aether fails them, and with no aether listening, the kernel does."""
    for name in syscalls.DANGEROUS:
        yield name, NOTIFY, []
    # A filter cannot see clone3's flags. On ENOSYS the C library falls back to clone.
    for name in (each for each in syscalls.KEYED if each != "clone3"):
        yield name, NOTIFY, [(5, NE, secret, 0)]
    for flag in NAMESPACES:
        yield "clone", NOTIFY, [(0, MASKED_EQ, flag, flag)]
    for number in syscalls.DANGEROUS_IOCTLS:
        yield "ioctl", NOTIFY, [(1, MASKED_EQ, 0xFFFF, number)]


def _disk_rules() -> Iterator[Rule]:
    """aether lets these go ahead. It paces the first, and leaves a mark for the second."""
    takes_space = (1, MASKED_EQ, _FALLOCATE_MODES_THAT_TAKE_NO_SPACE, 0)
    yield "fallocate", NOTIFY, [takes_space, (3, GT, _SMALL_ALLOCATION, 0)]
    # With no attributes, the call only asks for the version.
    yield "landlock_create_ruleset", NOTIFY, [(0, NE, 0, 0)]


def _splice_rules() -> Iterator[Rule]:
    """Splicing with a socket holds the pipe's lock while it waits, which would freeze aether.

    An offset shows that the other end is a file. Programs take EINVAL as the sign to copy instead.
    """
    yield "sendfile", ALLOW, [(2, NE, 0, 0)]
    yield "sendfile", ERRNO | errno.EINVAL, [(2, EQ, 0, 0)]
    yield "splice", ALLOW, [(1, NE, 0, 0)]
    yield "splice", ALLOW, [(1, EQ, 0, 0), (3, NE, 0, 0)]
    yield "splice", ERRNO | errno.EINVAL, [(1, EQ, 0, 0), (3, EQ, 0, 0)]


def _sharing_rules(secret: int) -> Iterator[Rule]:
    """A sandbox cannot join KSM, or claim a core's sibling threads, by itself."""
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
    of_core, with_new_value = (1, MASKED_EQ, 0xFF, resource.RLIMIT_CORE), (2, NE, 0, 0)
    yield "prlimit64", ALLOW, [of_core, (2, EQ, 0, 0)]
    yield "prlimit64", ignored, [of_core, with_new_value, (3, EQ, 0, 0)]
    yield "prlimit64", ERRNO | errno.EPERM, [of_core, with_new_value, (3, NE, 0, 0)]


def _socket_rules() -> Iterator[Rule]:
    """Asking for any rarer kind of socket would have the host load a module for it."""

    def protocols(when: list[Condition], numbers: tuple[int, ...]) -> Iterator[Rule]:
        return only("socket", when, 2, [(0xFFFF, n) for n in numbers], errno.EPROTONOSUPPORT)

    yield "socketpair", ALLOW, [(0, EQ, socket.AF_UNIX, 0)]
    yield "socket", ERRNO | errno.EAFNOSUPPORT, [(0, GT, socket.AF_NETLINK, 0)]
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
                else:
                    error = errno.EPERM if kind == socket.SOCK_RAW else errno.ESOCKTNOSUPPORT
                    yield "socket", ERRNO | error, when


@functools.cache
def _load() -> dict[str, Any]:
    library = lib.dlopen(b"libseccomp.so.2", os.RTLD_NOW)
    if not library:
        raise Unsupported("libseccomp.so.2 is missing: install `libseccomp2` or `libseccomp`")
    return {
        name: ffi.cast(signature, lib.dlsym(library, f"seccomp_{name}".encode()))
        for name, signature in _FUNCTIONS.items()
    }


@functools.cache
def _names() -> dict[int, str]:
    names = (*syscalls.DANGEROUS, *syscalls.KEYED, "clone", "ptrace")
    return {_load()["syscall_resolve_name"](name.encode()): name for name in names}


def name_of(call: int) -> str:
    """Of one that aether has refused."""
    request = syscalls.DANGEROUS_IOCTLS.get(call >> 16)
    return f"ioctl {request}" if request else _names().get(call, f"system call {call}")


def compile_filter(key: bytes, variant: Variant) -> int:
    """Returns a descriptor of a file that holds the key, and then the BPF program."""
    usual = rules(key, variant.has_gpu, variant.runs_qemu)
    return _compile(
        key, ERRNO | errno.ENOSYS, lane_filter.adapt(usual) if variant.is_lane else usual
    )


def compile_watch(key: bytes) -> int:
    """The small filter that each sandbox adds, so that its aether hears of dangerous calls."""
    tracing_aether: Rule = ("ptrace", NOTIFY, [(0, NE, 0, 0), (1, EQ, 1, 0)])
    watched = [*_watched_rules(int.from_bytes(key, "little")), tracing_aether, *_disk_rules()]
    return _compile(key, ALLOW, watched)


def _compile(key: bytes, default: int, all_rules: Iterable[Rule]) -> int:
    seccomp = _load()

    def check(status: int, what: str) -> None:
        if status < 0:
            raise Unsupported(f"libseccomp refused {what}: {os.strerror(-status)}")

    context = ffi.gc(seccomp["init"](default), seccomp["release"])
    # Other ABIs are shut out: on i386, socketcall would hide the arguments that we check.
    check(seccomp["attr_set"](context, _ATTRIBUTE_BAD_ARCH, KILL_PROCESS), "the ABI rule")
    seccomp["attr_set"](context, _ATTRIBUTE_OPTIMIZE, _BINARY_TREE)  # only a matter of speed
    for name, action, conditions in all_rules:
        number = seccomp["syscall_resolve_name"](name.encode())
        if number >= 0:
            array = ffi.new("scmp_arg_cmp[]", conditions)
            check(seccomp["rule_add_array"](context, action, number, len(conditions), array), name)
    fd = os.memfd_create("seccomp")
    os.write(fd, key)
    check(seccomp["export_bpf"](context, fd), "to export the filter")
    return fd
