"""The rules of the watch filter, the seccomp filter that hands a container's calls to its aether.

`_native/aether/notifications.c` has what becomes of each. The kernel compiles this filter anew for
every container, so it is kept small.
"""

import socket
from collections.abc import Iterator

from dsec.isolation import syscalls
from dsec.isolation.filter_rules import EQ, GT, MASKED_EQ, NE, NOTIFY, Rule

SMALL_ALLOCATION = 64 << 10
"""Allocations up to this size take space little faster than writes do."""
TAKES_SPACE = (1, MASKED_EQ, 0x02 | 0x08 | 0x20, 0)
"""This matches a fallocate that neither punches a hole, nor collapses or inserts a range."""
NOT_OF_PID_1 = (0, NE, 1, 0)

_DEVICE_MASK, _DEVICE = 0o130000, 0o020000  # they match a character device and a block device
_IPV6_TRANSPARENT = 75


def refused(secret: int) -> Iterator[Rule]:
    """Yield the rules for the calls that aether refuses and records.

    The main filter has these rules too, so that the kernel fails the calls if there is no aether.
    """
    for name in syscalls.DANGEROUS:
        yield name, NOTIFY, []
    # A filter cannot see clone3's flags. On ENOSYS the C library falls back to clone.
    for name in (each for each in syscalls.KEYED if each not in ("clone3", "unshare")):
        yield name, NOTIFY, [(5, NE, secret, 0)]
    for number in syscalls.DANGEROUS_IOCTLS:
        yield "ioctl", NOTIFY, [(1, MASKED_EQ, 0xFFFF, number)]
    yield "socket", NOTIFY, [(0, EQ, socket.AF_PACKET, 0)]
    for family in (socket.AF_INET, socket.AF_INET6):
        yield "socket", NOTIFY, [(0, EQ, family, 0), (1, MASKED_EQ, 0xF, socket.SOCK_RAW)]


def on_every_architecture() -> Iterator[Rule]:
    """Yield the rules that read the same for a 32-bit program, and never match aether's calls."""
    yield "mknod", NOTIFY, [(1, MASKED_EQ, _DEVICE_MASK, _DEVICE)]
    yield "mknodat", NOTIFY, [(2, MASKED_EQ, _DEVICE_MASK, _DEVICE)]
    # With no attributes, the call only asks for the version.
    yield "landlock_create_ruleset", NOTIFY, [(0, NE, 0, 0)]
    # An offset shows that one end is a file, so the call cannot wait for long with a pipe locked.
    yield "sendfile", NOTIFY, [(2, EQ, 0, 0)]
    yield "splice", NOTIFY, [(1, EQ, 0, 0), (3, EQ, 0, 0)]


def rules(secret: int) -> Iterator[Rule]:
    """Yield the watch filter's rules. A call that none matches is left to the main filter."""
    yield from refused(secret)
    yield from on_every_architecture()
    yield "ptrace", NOTIFY, [(0, NE, 0, 0), (1, EQ, 1, 0)]
    yield "fallocate", NOTIFY, [TAKES_SPACE, (3, GT, SMALL_ALLOCATION, 0)]
    yield "setsockopt", NOTIFY, [(1, EQ, socket.SOL_IP, 0), (2, EQ, socket.IP_TRANSPARENT, 0)]
    yield "setsockopt", NOTIFY, [(1, EQ, socket.IPPROTO_IPV6, 0), (2, EQ, _IPV6_TRANSPARENT, 0)]

    not_aethers = (5, NE, secret, 0)
    yield "sysinfo", NOTIFY, [not_aethers]
    yield "sched_getaffinity", NOTIFY, [NOT_OF_PID_1, not_aethers]
    yield "sched_setaffinity", NOTIFY, [NOT_OF_PID_1, not_aethers]
    for number in (syscalls.GET_FILE_FLAGS, syscalls.SET_FILE_FLAGS):
        yield "ioctl", NOTIFY, [(1, MASKED_EQ, 0xFFFF, number), not_aethers]
