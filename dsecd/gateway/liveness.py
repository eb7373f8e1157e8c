"""Memory that a gateway shares with the daemon, to show that it runs and whom it is serving.

It is not a file on disk, because a write to one can wait for as long as a sandbox keeps the disk
busy. It ends with its gateway, unless a daemon has it open.
"""

import ctypes
import fcntl
import mmap
import os
from collections.abc import MutableSequence

from dsec.isolation.network.addresses import SLOTS

BEAT_INTERVAL_S = 0.1
STALL_S = 1.0
"""A shorter pause in the heartbeat is ordinary latency."""
_MIN_BUSY_SHARE = 0.1
_LONGEST_BUSY_S = 10
STALLED = "the network's gateway stalled"


class Liveness(ctypes.Structure):
    """The gateway's heartbeat, its stalls, and its counts of each sandbox's work in progress.

    The layout must last across upgrades, as a gateway does. Times are on the monotonic clock.
    """

    beat_at: float
    cpu_s_at_beat: float
    stall_start: float
    stall_end: float
    """These two cover every stall that the gateway has come out of since `accounted_until`."""
    accounted_until: float
    """All shards have recorded which sandboxes sent something during stalls up to this time."""
    in_progress: MutableSequence[int]
    """For each slot, how many connections and lookups are open."""
    in_doubt: MutableSequence[int]
    """For each slot, how many requests have failed or are slow, and await a probe's verdict."""

    _fields_ = (
        ("beat_at", ctypes.c_double),
        ("cpu_s_at_beat", ctypes.c_double),
        ("stall_start", ctypes.c_double),
        ("stall_end", ctypes.c_double),
        ("accounted_until", ctypes.c_double),
        ("in_progress", ctypes.c_int32 * SLOTS.stop),
        ("in_doubt", ctypes.c_int32 * SLOTS.stop),
    )

    def has_stall_after(self, accounted_until: float) -> bool:
        """Say whether one who has accounted up to that time has yet to record a stall.

        What was sent in a stall's last moments waited too briefly to count.
        """
        return self.stall_end > accounted_until + STALL_S / 2

    def shows_a_stall(self, now: float, cpu_s: float) -> bool:
        """Say whether the time since the last beat is a stall, given the gateway's CPU time.

        A gateway that is merely busy has not stalled, since a sandbox can keep it busy.
        """
        silent_s = now - self.beat_at
        busy_s = cpu_s - self.cpu_s_at_beat
        if silent_s >= _LONGEST_BUSY_S:
            return True
        return silent_s >= STALL_S and busy_s < silent_s * _MIN_BUSY_SHARE


def create() -> int:
    """Create the shared memory, and return its descriptor.

    It is sealed against shrinking, which would crash its reader.
    """
    fd = os.memfd_create("vitals", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, ctypes.sizeof(Liveness))
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    return fd


def attach(fd: int) -> Liveness:
    """Map the shared memory behind a descriptor that `create` has made."""
    return Liveness.from_buffer(mmap.mmap(fd, ctypes.sizeof(Liveness)))
