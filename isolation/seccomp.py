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
from dsec.isolation import syscalls
from libdsec.errors import Unsupported

KEY_SIZE = 8

_ALLOW, _ERRNO, _KILL_PROCESS = 0x7FFF0000, 0x00050000, 0x80000000
_NOTIFY, _NEW_LISTENER = 0x7FC00000, 8
_NE, _EQ, _GT, _MASKED_EQ = 1, 4, 6, 7
_ATTRIBUTE_BAD_ARCH, _ATTRIBUTE_OPTIMIZE, _BINARY_TREE = 2, 8, 2
_FUNCTIONS = {
    "init": "void *(*)(uint32_t)",
    "release": "void (*)(void *)",
    "attr_set": "int (*)(void *, int, uint32_t)",
    "syscall_resolve_name": "int (*)(const char *)",
    "rule_add_array": "int (*)(void *, uint32_t, int, unsigned, const scmp_arg_cmp *)",
    "export_bpf": "int (*)(void *, int)",
}

_NAMESPACES = [
    getattr(lib, f"CLONE_NEW{name}")
    for name in ("USER", "NS", "PID", "NET", "IPC", "UTS", "CGROUP")
]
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
_CLONE_PARENT = 0x8000

_FALLOCATE_MODES_THAT_TAKE_NO_SPACE = 0x02 | 0x08 | 0x20  # punch a hole, collapse, and insert
_SMALL_ALLOCATION = 64 << 10
"""Allocations up to this size take space little faster than writes do."""


class Variant(NamedTuple):
    is_lane: bool = False
    has_gpu: bool = False
    runs_qemu: bool = False


Condition = tuple[int, int, int, int]
Rule = tuple[str, int, list[Condition]]


def _outside(
    prefixes: list[tuple[int, int]], bit: int, value: int = 0
) -> Iterator[tuple[int, int]]:
    """Masks and values that match each 16-bit number that none of `prefixes` matches.

    A rule cannot say "all but", so this walks the binary tree of numbers from the top bit down.
    """
    mask = 0xFFFF >> bit << bit
    below = [(m, v) for m, v in prefixes if v & mask == value]
    if not below:
        yield mask, value
    elif all(m != mask for m, _ in below):
        yield from _outside(below, bit - 1, value)
        yield from _outside(below, bit - 1, value | 1 << (bit - 1))


def rules(key: bytes, has_gpu: bool = False, runs_qemu: bool = False) -> Iterator[Rule]:
    for name in syscalls.ALLOWED:
        yield name, _ALLOW, []
    for name in syscalls.FORBIDDEN:
        yield name, _ERRNO | errno.EPERM, []

    secret = int.from_bytes(key, "little")
    for name in syscalls.KEYED:
        yield name, _ALLOW, [(5, _EQ, secret, 0)]
    yield "clone", _ALLOW, [(0, _MASKED_EQ, sum(_NAMESPACES), 0)]
    yield from _watched_rules(secret)

    # A listener of the sandbox's own could let those calls go ahead.
    with_listener = (1, _MASKED_EQ, _NEW_LISTENER, _NEW_LISTENER)
    yield "seccomp", _ALLOW, [(1, _MASKED_EQ, _NEW_LISTENER, 0)]
    yield "seccomp", _ALLOW, [with_listener, (5, _EQ, secret, 0)]
    yield "seccomp", _ERRNO | errno.EINVAL, [with_listener, (5, _NE, secret, 0)]

    for value in _PERSONALITIES:
        yield "personality", _ALLOW, [(0, _MASKED_EQ, 0xFFFFFFFF, value)]

    yield from _splice_rules()
    yield from _sharing_rules(secret)
    yield from _core_limit_rules()
    yield from _socket_rules()

    passed = [
        (0xFF00, _SOCKET_IOCTLS),
        *_outside([(0xFFFF, termios.TIOCSETD)], 8, _TERMINAL_IOCTLS),
    ]
    passed += [(0xFFFF, number) for number in (*_FILE_IOCTLS, *_LISTENER_IOCTLS)]
    passed += [(0xFF00, family) for family in _NVIDIA_IOCTLS if has_gpu]
    passed += [(0xFF00, family) for family in _QEMU_IOCTLS if runs_qemu]
    for mask, value in passed:
        yield "ioctl", _ALLOW, [(1, _MASKED_EQ, mask, value)]
    for mask, value in _outside(passed + [(0xFFFF, n) for n in syscalls.DANGEROUS_IOCTLS], 16):
        yield "ioctl", _ERRNO | errno.ENOTTY, [(1, _MASKED_EQ, mask, value)]


def _watched_rules(secret: int) -> Iterator[Rule]:
    """Both filters have these. aether fails them, and with no aether listening, the kernel does."""
    for name in syscalls.DANGEROUS:
        yield name, _NOTIFY, []
    # A filter cannot see clone3's flags. On ENOSYS the C library falls back to clone.
    for name in (each for each in syscalls.KEYED if each != "clone3"):
        yield name, _NOTIFY, [(5, _NE, secret, 0)]
    for flag in _NAMESPACES:
        yield "clone", _NOTIFY, [(0, _MASKED_EQ, flag, flag)]
    for number in syscalls.DANGEROUS_IOCTLS:
        yield "ioctl", _NOTIFY, [(1, _MASKED_EQ, 0xFFFF, number)]


def _disk_rules() -> Iterator[Rule]:
    """aether lets these go ahead. It paces the first, and leaves a mark for the second."""
    takes_space = (1, _MASKED_EQ, _FALLOCATE_MODES_THAT_TAKE_NO_SPACE, 0)
    yield "fallocate", _NOTIFY, [takes_space, (3, _GT, _SMALL_ALLOCATION, 0)]
    # With no attributes, the call only asks for the version.
    yield "landlock_create_ruleset", _NOTIFY, [(0, _NE, 0, 0)]


def _for_a_lane(usual: Iterable[Rule]) -> Iterator[Rule]:
    """It has no aether to fail calls, and its parent, which has no key, enters each room."""
    refused = _ERRNO | errno.EPERM
    for name, action, conditions in usual:
        if action == _NOTIFY:
            action = _ERRNO | errno.ENOTTY if name == "ioctl" else refused
        if name not in ("setns", "ptrace", "clone"):
            yield name, action, conditions
    # These two need a capability, which no call has.
    yield "setns", _ALLOW, []
    barred = [each for each in _NAMESPACES if each != lib.CLONE_NEWPID]
    barred.append(_CLONE_PARENT)  # it would leave the parent a process to reap
    yield "clone", _ALLOW, [(0, _MASKED_EQ, sum(barred), 0)]
    for flag in barred:
        yield "clone", refused, [(0, _MASKED_EQ, flag, flag)]
    yield "ptrace", refused, []  # a traced process can hold up its room's end


def _only(
    name: str, when: list[Condition], argument: int, passed: list[tuple[int, int]], error: int
) -> Iterator[Rule]:
    """Allows the call if the argument's low 16 bits match a mask and value, and else fails it."""
    for mask, value in passed:
        yield name, _ALLOW, [*when, (argument, _MASKED_EQ, mask, value)]
    for mask, value in _outside(passed, 16):
        yield name, _ERRNO | error, [*when, (argument, _MASKED_EQ, mask, value)]


def _splice_rules() -> Iterator[Rule]:
    """Splicing with a socket holds the pipe's lock while it waits, which would freeze aether.

    An offset shows that the other end is a file. Programs take EINVAL as the sign to copy instead.
    """
    yield "sendfile", _ALLOW, [(2, _NE, 0, 0)]
    yield "sendfile", _ERRNO | errno.EINVAL, [(2, _EQ, 0, 0)]
    yield "splice", _ALLOW, [(1, _NE, 0, 0)]
    yield "splice", _ALLOW, [(1, _EQ, 0, 0), (3, _NE, 0, 0)]
    yield "splice", _ERRNO | errno.EINVAL, [(1, _EQ, 0, 0), (3, _EQ, 0, 0)]


def _sharing_rules(secret: int) -> Iterator[Rule]:
    """A sandbox cannot join KSM, or claim a core's sibling threads, by itself."""
    refused = _ERRNO | errno.EINVAL  # as from a kernel that lacks these
    for name, argument, numbers in (
        ("prctl", 0, (_PR_SCHED_CORE, _PR_SET_MEMORY_MERGE)),
        ("madvise", 2, (mmap.MADV_MERGEABLE,)),
    ):
        for mask, value in _outside([(0xFFFF, number) for number in numbers], 8):
            yield name, _ALLOW, [(argument, _MASKED_EQ, mask & 0xFF, value)]
        for number in numbers:
            matches = (argument, _MASKED_EQ, 0xFF, number)
            yield name, _ALLOW, [matches, (5, _EQ, secret, 0)]
            yield name, refused, [matches, (5, _NE, secret, 0)]


def _core_limit_rules() -> Iterator[Rule]:
    """Keep the core limit at the value that `core_dumps.py` explains.

    Many programs set it to 0 when they start, and some give up if that fails. So a change seems to
    succeed, and does nothing. A filter cannot write to memory, so a call that also asks for the old
    value has to fail.
    """
    ignored = _ERRNO | 0
    for name, argument in (("setrlimit", 0), ("prlimit64", 1)):
        for mask, value in _outside([(0xFFFF, resource.RLIMIT_CORE)], 8):
            yield name, _ALLOW, [(argument, _MASKED_EQ, mask & 0xFF, value)]
    yield "setrlimit", ignored, [(0, _MASKED_EQ, 0xFF, resource.RLIMIT_CORE)]
    of_core, with_new_value = (1, _MASKED_EQ, 0xFF, resource.RLIMIT_CORE), (2, _NE, 0, 0)
    yield "prlimit64", _ALLOW, [of_core, (2, _EQ, 0, 0)]
    yield "prlimit64", ignored, [of_core, with_new_value, (3, _EQ, 0, 0)]
    yield "prlimit64", _ERRNO | errno.EPERM, [of_core, with_new_value, (3, _NE, 0, 0)]


def _socket_rules() -> Iterator[Rule]:
    """Asking for any rarer kind of socket would have the host load a module for it."""

    def protocols(when: list[Condition], numbers: tuple[int, ...]) -> Iterator[Rule]:
        return _only("socket", when, 2, [(0xFFFF, n) for n in numbers], errno.EPROTONOSUPPORT)

    yield "socketpair", _ALLOW, [(0, _EQ, socket.AF_UNIX, 0)]
    yield "socket", _ERRNO | errno.EAFNOSUPPORT, [(0, _GT, socket.AF_NETLINK, 0)]
    for family in range(socket.AF_NETLINK + 1):
        of_family = (0, _EQ, family, 0)
        if family == socket.AF_UNIX:
            yield "socket", _ALLOW, [of_family]
        elif family == socket.AF_NETLINK:
            yield from protocols([of_family], _NETLINK_PROTOCOLS)
        elif family not in (socket.AF_INET, socket.AF_INET6):
            yield "socket", _ERRNO | errno.EAFNOSUPPORT, [of_family]
        else:
            for kind in range(16):
                when = [of_family, (1, _MASKED_EQ, 0xF, kind)]
                if kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
                    yield from protocols(when, _IP_PROTOCOLS)
                else:
                    error = errno.EPERM if kind == socket.SOCK_RAW else errno.ESOCKTNOSUPPORT
                    yield "socket", _ERRNO | error, when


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
    return _compile(key, _ERRNO | errno.ENOSYS, _for_a_lane(usual) if variant.is_lane else usual)


def compile_watch(key: bytes) -> int:
    """The small filter that each sandbox adds, so that its aether hears of dangerous calls."""
    tracing_aether: Rule = ("ptrace", _NOTIFY, [(0, _NE, 0, 0), (1, _EQ, 1, 0)])
    watched = [*_watched_rules(int.from_bytes(key, "little")), tracing_aether, *_disk_rules()]
    return _compile(key, _ALLOW, watched)


def _compile(key: bytes, default: int, all_rules: Iterable[Rule]) -> int:
    seccomp = _load()

    def check(status: int, what: str) -> None:
        if status < 0:
            raise Unsupported(f"libseccomp refused {what}: {os.strerror(-status)}")

    context = ffi.gc(seccomp["init"](default), seccomp["release"])
    # Other ABIs are shut out: on i386, socketcall would hide the arguments that we check.
    check(seccomp["attr_set"](context, _ATTRIBUTE_BAD_ARCH, _KILL_PROCESS), "the ABI rule")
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
