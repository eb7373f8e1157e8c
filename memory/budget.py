"""The arithmetic of a node's memory: its capacity, its headroom, and what is left of each.

Sandboxes' limits add up to far more than a node has, so a limit is not a reservation. Instead the
node keeps one stretch of memory free, the headroom, which is as large as the largest limit. That
lets any one sandbox reach its limit. `lending.py` decides which one may.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

from libdsec import memory_limits
from libdsec.errors import InvalidArgument

MIB = 1 << 20
_OVERSHOOT = 512 * MIB
"""What other sandboxes may take in the moment before they are held, where the host can spare it."""


class Reading(NamedTuple):
    """The node's memory at one moment. Cached files count as free throughout."""

    taken_at: float = float("-inf")
    used: int = 0
    unclaimed: int = 0
    """What is left of the capacity with the headroom kept free. It is negative past that point."""
    free: int = 0
    """What sandboxes can take, the headroom included, before the kernel has to kill."""
    swap_free: int = 0
    margin: int = 0
    """How much of `free` is to be left over when the borrower has reached its limit."""
    floor: int = 0
    """How little of `free` is left when even the borrower has to wait."""
    largest_need: int = 0
    """The most that any one sandbox may still take under its limit."""

    @property
    def available(self) -> int:
        return max(0, self.unclaimed)


@dataclass(frozen=True)
class Budget:
    """The sizes that are fixed when the daemon starts, in bytes."""

    ceiling: int
    """The host's memory, or the limit on an enclosing cgroup, less the host's share."""
    hosts_share: int
    capacity: int
    """What sandboxes may hold together, other than by borrowing: `memory_mb`, or the ceiling."""
    reserve: int

    @classmethod
    def of(cls, total: int, capacity: int | None) -> Self:
        if capacity and capacity > total:
            raise InvalidArgument(f"memory_mb is more than the {total >> 20} MiB that there are")
        hosts_share = min(max(total // 20, 128 * MIB), 4096 * MIB)
        capacity = capacity or total - hosts_share
        reserve = min(max(capacity // 16, 16 * MIB), 2048 * MIB)
        return cls(max(capacity, total - hosts_share), hosts_share, capacity, reserve)

    @property
    def largest_limit_mb(self) -> int:
        """The largest limit that a sandbox could reach if it were alone on the node."""
        return min(self.capacity, self.ceiling - self.reserve) // MIB

    def default_limit_mb(self, usual_mb: int) -> int:
        """Return the usual default limit, or the most that a smaller node can always deliver."""
        deliverable_mb = min(self.largest_limit_mb, self.ceiling // 2 // MIB)
        return min(usual_mb, max(memory_limits.LEAST_MB, deliverable_mb))

    def deliverable_limit_mb(self, obtainable: int) -> int:
        """Return the largest limit that the headroom covers, if the node can get so many bytes.

        Half of them is rounded down to a whole GiB, so that the answer seldom changes as other
        programs on the host come and go.
        """
        half = min(self.ceiling, obtainable) // 2
        return min(self.largest_limit_mb, (half - half % (1024 * MIB)) // MIB)

    def check_limit(self, limit_mb: int) -> None:
        """Refuse a limit that could never hold, since the node's would be reached first."""
        if limit_mb > self.largest_limit_mb:
            raise memory_limits.too_large(limit_mb, self.largest_limit_mb)

    def kernel_limit(self, largest_limit: int, uncharged: int = 0) -> int:
        """Return the limit for the node's cgroup: the capacity, and the headroom that fits.

        `uncharged` is what the kernel spends on the sandboxes outside that cgroup.
        """
        return min(self.ceiling - uncharged, self.capacity + largest_limit + _OVERSHOOT)

    def reading(
        self,
        *,
        now: float,
        used: int,
        free_outside: int,
        swap_free: int,
        largest_limit: int,
        largest_need: int,
        uncharged: int = 0,
    ) -> Reading:
        """Work out what is left.

        `free_outside` is what the host and the enclosing cgroups can still give. `largest_need` is
        the most that any one sandbox may still take under its limit.
        """
        total = max(0, min(self.kernel_limit(largest_limit, uncharged), used + free_outside))
        # One very large limit must not keep every other sandbox off the node.
        headroom = min(largest_need, total // 2)
        overshoot = max(0, total - self.capacity - largest_limit)
        reserve = min(self.reserve, max(total // 16, 16 * MIB))
        return Reading(
            taken_at=now,
            used=used,
            unclaimed=min(self.capacity, total - headroom) - used,
            free=total - used,
            swap_free=swap_free,
            margin=reserve + overshoot,
            floor=reserve + overshoot // 2,
            largest_need=largest_need,
        )
