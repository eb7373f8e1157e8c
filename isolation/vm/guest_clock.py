"""Keeps a VM's timeouts fair on a busy node, by the rules of `_native/common/starvation.h`.

A guest cannot tell that its virtual CPUs were kept waiting. So the host measures that, and gives
the guest's aether credit for it, which stops the clocks of its commands for as long.
"""

import time
from typing import NamedTuple, Self

from dsec.dsecd._native import lib


class HostCounters(NamedTuple):
    """What a VM has used and waited for, as the host's kernel counts it, in nanoseconds."""

    wall_ns: int
    cpu_ns: int = 0
    stalled_ns: int = 0
    """Waits for a CPU, less those that its own limit caused."""
    memory_stalled_ns: int = 0
    io_ns: int = 0

    @classmethod
    def unknown(cls) -> Self:
        return cls(time.monotonic_ns())

    def since(self, earlier: "HostCounters") -> "HostCounters":
        return HostCounters(*(max(0, now - then) for now, then in zip(self, earlier, strict=True)))

    @property
    def uncounted_ns(self) -> int:
        """Of a difference: how much of its wall time does not count towards a timeout."""
        return max(0, min(self.stalled_ns, self.wall_ns - self.cpu_ns))

    def is_starved(self, timeout_s: float) -> bool:
        """Of a difference: whether so little has counted that the timeout may never come."""
        is_overdue = self.wall_ns > timeout_s * 1e9 + lib.STARVED_AFTER_NS
        counted_ns = self.wall_ns - self.uncounted_ns
        return bool(is_overdue and counted_ns < self.wall_ns / lib.STARVED_BELOW_ONE_IN)
