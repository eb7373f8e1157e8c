"""How the system call filter of a function call differs from a container's."""

import errno
from collections.abc import Iterable, Iterator

from dsec.dsecd._native import lib
from dsec.isolation.filter_rules import ALLOW, ERRNO, MASKED_EQ, NAMESPACES, NOTIFY, Rule

_CLONE_PARENT = 0x8000


def adapt(usual: Iterable[Rule]) -> Iterator[Rule]:
    """Turn a container's rules into an executor's.

    An executor has no aether to fail calls, so the filter fails them itself. Its fork server has no
    key, and must still enter each jail.
    """
    refused = ERRNO | errno.EPERM
    for name, action, conditions in usual:
        if action == NOTIFY:
            action = ERRNO | errno.ENOTTY if name == "ioctl" else refused
        if name not in ("setns", "ptrace", "clone"):
            yield name, action, conditions
    # These two need a capability, which no call has.
    yield "setns", ALLOW, []
    barred = [each for each in NAMESPACES if each != lib.CLONE_NEWPID]
    barred.append(_CLONE_PARENT)  # it would leave the fork server a process to reap
    yield "clone", ALLOW, [(0, MASKED_EQ, sum(barred), 0)]
    for flag in barred:
        yield "clone", refused, [(0, MASKED_EQ, flag, flag)]
    yield "ptrace", refused, []  # a traced process can hold up its jail's end
