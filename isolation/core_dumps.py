"""Keeps a crash in a sandbox from starting the host's handler of core dumps.

`kernel.core_pattern` is the same for the whole host. If it is a pipe, the kernel starts that
program as the host's root and gives it the memory of the process, even at a core limit of 0. It
skips the program only at a limit of exactly 1, by which it knows a crash of the handler itself. One
byte is also too little for a core file. The launcher sets that limit, and the system call filter
keeps a sandbox from changing it.
"""

import contextlib
import resource
from pathlib import Path

_PATTERN = Path("/proc/sys/kernel/core_pattern")


def _pattern() -> bytes:
    with contextlib.suppress(FileNotFoundError):  # the kernel is built without core dumps
        return _PATTERN.read_bytes()
    return b""


def limit_for_sandboxes() -> int:
    """Return the sandboxes' core limit, both soft and hard.

    Raising a hard limit of 0 takes a capability that a daemon in a container may lack, so that is
    tried only on a host that has a handler.
    """
    hard_limit = resource.getrlimit(resource.RLIMIT_CORE)[1]
    return 1 if hard_limit != 0 or _pattern().startswith(b"|") else 0


def go_to_a_socket() -> bool:
    """Say whether the host sends dumps to a socket, which Linux 6.16 added and no limit stops."""
    return _pattern().startswith(b"@")
