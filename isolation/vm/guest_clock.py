"""Keeps a VM's timeouts fair on a busy node, by the rules of `_native/common/starvation.h`.

A guest cannot tell that its virtual CPUs were kept waiting. So the host measures that, and gives
the guest's aether credit for it, which stops the clocks of its commands for as long.
"""

import time
from typing import NamedTuple, Self

from dsec.dsecd._native import lib

_LONGEST_SINGLE_WAIT_NS = 5 * 10**9


class HostCounters(NamedTuple):
    """What a VM has used and waited for, as the host's kernel counts it, in nanoseconds."""

    wall_ns: int
    cpu_ns: int = 0
    stalled_ns: int = 0
    """The time that it has waited for a CPU, less the waits that its own limit caused."""
    memory_stalled_ns: int = 0
    io_ns: int = 0

    @classmethod
    def unknown(cls) -> Self:
        """Return counters that have only the time, for a VM whose cgroups cannot be read."""
        return cls(time.monotonic_ns())

    def since(self, earlier: "HostCounters") -> "HostCounters":
        """Return the counters of the interval between an earlier reading and this one."""
        return HostCounters(*(max(0, now - then) for now, then in zip(self, earlier, strict=True)))

    @property
    def uncounted_ns(self) -> int:
        """The part of an interval's wall time that does not count towards a timeout."""
        return max(0, min(self.stalled_ns, self.wall_ns - self.cpu_ns))

    def is_starved(self, timeout_s: float) -> bool:
        """Say whether so little of an interval has counted that the timeout may never come."""
        is_overdue = self.wall_ns > timeout_s * 1e9 + lib.STARVED_AFTER_NS
        counted_ns = self.wall_ns - self.uncounted_ns
        return bool(is_overdue and counted_ns < self.wall_ns / lib.STARVED_BELOW_ONE_IN)


class CreditMeter:
    """Turns one VM's counters into credit, a piece at a time.

    The kernel counts a thread's wait only when it is over, so a reading can show a wait that is
    longer than the time since the last one. The time in which the VM did not run is therefore kept
    for a while, and set against waits that show later.
    """

    def __init__(self, start: HostCounters) -> None:
        self._last = start
        self._unexplained_ns = 0

    def take(self, now: HostCounters) -> int:
        """Return the nanoseconds that are due since the last call."""
        passed, self._last = now.since(self._last), now
        not_running_ns = max(0, self._unexplained_ns + passed.wall_ns - passed.cpu_ns)
        credit_ns = min(passed.stalled_ns, not_running_ns)
        self._unexplained_ns = min(not_running_ns - credit_ns, _LONGEST_SINGLE_WAIT_NS)
        return credit_ns
