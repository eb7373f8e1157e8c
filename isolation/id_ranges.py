"""Gives each sandbox host ids that no other sandbox on the host has, under any daemon.

A range is held by a lock on one byte of a shared file. The sandbox's aether inherits the locked
descriptor, so the range stays taken exactly as long as the sandbox exists.

The host has too few ids to give each sandbox more than 65,536 of its own. The larger ones, which
archives and directory services use, are the same for all sandboxes, and lie above 2**31 outside.
"""

import fcntl
import os
import random
import struct
from pathlib import Path
from typing import NamedTuple

from dsec.dsecd._native import ffi
from libdsec.errors import NoCapacity

IDS_PER_SANDBOX = 1 << 16
RANGES = 16000
SPAN = (RANGES + 1) * IDS_PER_SANDBOX
MAX_ID = 2**31 - 1
"""The largest id in a sandbox."""
_FIRST_SHARED_ID = 2**31
LOCKS = Path("/run/dsec/id-ranges")
_RANGES_IN_A_FILE = 64  # each lock or close goes through all of a file's locks


class IdRange(NamedTuple):
    """The host's ids that one sandbox has, and the descriptor whose lock holds them."""

    lock_fd: int
    root: int
    """The host's id for the sandbox's id 0."""
    creator: int
    """The id that owns the user namespace and runs aether. It is unmapped, so none can take it."""

    @property
    def id_map(self) -> str:
        """The text of the user namespace's uid_map and gid_map."""
        shared = f"{IDS_PER_SANDBOX} {_FIRST_SHARED_ID} {MAX_ID + 1 - IDS_PER_SANDBOX}"
        return f"0 {self.root} {IDS_PER_SANDBOX}\n{shared}\n"


def _open(byte: int) -> int:
    return os.open(f"{LOCKS}/{byte // _RANGES_IN_A_FILE}", os.O_RDONLY | os.O_CREAT, 0o600)


def _lock(fd: int, command: int, kind: int, byte: int) -> int:
    """Make an fcntl lock request for one byte, and return the type of lock in the answer."""
    request = ffi.new("struct flock *", {"l_type": kind, "l_start": byte, "l_len": 1})
    answer = fcntl.fcntl(fd, command, bytes(ffi.buffer(request)))
    return int(struct.unpack_from("h", answer)[0])


class IdRanges:
    """Hands out the ranges of user and group ids from `first_id` on."""

    def __init__(self, first_id: int) -> None:
        self.first_id = first_id
        self._next = random.randrange(RANGES)
        LOCKS.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The lock files are made now, since the disk may be full later.
        for byte in range(first_id // IDS_PER_SANDBOX, (first_id + SPAN) // IDS_PER_SANDBOX):
            if byte % _RANGES_IN_A_FILE == 0:
                os.close(_open(byte))

    def claim(self) -> IdRange:
        """Lock a range that is free, and return it. The caller closes its descriptor."""
        for _ in range(RANGES):
            index = self._next = (self._next + 1) % RANGES
            root = self.first_id + (index + 1) * IDS_PER_SANDBOX
            byte = root // IDS_PER_SANDBOX
            # The file is read-only, so take a shared lock and then look for another holder.
            fd = _open(byte)
            _lock(fd, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, byte)
            if _lock(fd, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, byte) == fcntl.F_UNLCK:
                return IdRange(fd, root, self.first_id + index)
            os.close(fd)
        raise NoCapacity(f"all {RANGES} id ranges on this host are in use")
