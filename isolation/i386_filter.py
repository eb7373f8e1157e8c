"""The filters' rules for 32-bit programs on x86-64, and for `int 0x80` from 64-bit ones.

A register there holds only half of the key, so no keyed call is let through.
"""

import errno
from collections.abc import Iterable, Iterator

from dsec.isolation import syscalls, watch_filter
from dsec.isolation.filter_rules import ALLOW, EQ, ERRNO, GT, MASKED_EQ, NE, NOTIFY, Rule

_KEY_ARGUMENT = 5
_SOCKET, _SOCKETPAIR = 1, 8  # as the first argument of socketcall


def _new_socket_rules() -> Iterator[Rule]:
    """Yield the rules that hand new sockets to aether, as `_native/aether/socketcall.h` explains.

    The direct `socket` and `socketpair` calls fail with ENOSYS.
    """
    for call in (_SOCKET, _SOCKETPAIR):
        yield "socketcall", NOTIFY, [(0, EQ, call, 0)]


def main_rules(native: Iterable[Rule]) -> Iterator[Rule]:
    """Derive the main filter's rules from those for the host's own architecture."""
    sets_flags = (1, MASKED_EQ, 0xFFFF, syscalls.SET_FILE_FLAGS)
    for name, action, conditions in native:
        needs_key = any(each[:2] == (_KEY_ARGUMENT, EQ) for each in conditions)
        if needs_key or name in ("socket", "socketpair"):
            continue
        conditions = [each for each in conditions if each[0] != _KEY_ARGUMENT]
        if action == NOTIFY and sets_flags not in conditions:  # the watch filter lacks these
            action = ERRNO | (errno.ENOTTY if name == "ioctl" else errno.EPERM)
        yield name, action, conditions
        if name == "sendfile":
            yield "sendfile64", action, conditions
    yield from ((name, ALLOW, []) for name in syscalls.ALLOWED_ON_I386)
    yield from _new_socket_rules()


def watch_rules() -> Iterator[Rule]:
    """Yield the watch filter's rules, which cover only the calls that aether serves.

    The dangerous calls fail with no event.
    """
    yield from watch_filter.on_every_architecture()
    yield from _new_socket_rules()
    yield "sendfile64", NOTIFY, [(2, EQ, 0, 0)]
    # The length is in two registers.
    yield "fallocate", NOTIFY, [watch_filter.TAKES_SPACE, (4, GT, watch_filter.SMALL_ALLOCATION, 0)]
    yield "fallocate", NOTIFY, [watch_filter.TAKES_SPACE, (5, NE, 0, 0)]
    yield "sysinfo", NOTIFY, []
    yield "sched_getaffinity", NOTIFY, [watch_filter.NOT_OF_PID_1]
    yield "sched_setaffinity", NOTIFY, [watch_filter.NOT_OF_PID_1]
    for number in (syscalls.GET_FILE_FLAGS, syscalls.SET_FILE_FLAGS):
        yield "ioctl", NOTIFY, [(1, MASKED_EQ, 0xFFFF, number)]
