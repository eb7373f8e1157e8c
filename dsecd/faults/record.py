"""What the node keeps for each sandbox about the platform faults that have touched it."""

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from dsec.dsecd.faults.outages import Outage
from dsec.dsecd.faults.subject import Readings
from libdsec.results import PlatformFault, from_wire

MAX_FAULTS = 100
"""A sandbox's list is no longer than this. Further faults extend its last entry."""
_SAME_FAULT_WITHIN_S = 2


def to_epoch(moment: float) -> float:
    """Convert a time on the monotonic clock to seconds since the epoch."""
    return moment + time.time() - time.monotonic()


def to_monotonic(moment: float) -> float:
    return moment - time.time() + time.monotonic()


def with_outages(faults: Sequence[PlatformFault], outages: Sequence[Outage]) -> list[PlatformFault]:
    """Add outages to a sandbox's list. One that continues an entry of its part extends that."""
    merged = list(faults)
    for outage in sorted(outages, key=lambda each: each.start):
        first_at, last_at = to_epoch(outage.start), to_epoch(outage.end)
        index = _index_to_extend(merged, outage, first_at)
        if index is None:
            merged.append(PlatformFault(outage.cause, first_at, last_at, outage.part))
        elif last_at > merged[index].last_at:
            merged[index] = dataclasses.replace(merged[index], last_at=last_at)
    return merged


def _index_to_extend(faults: list[PlatformFault], outage: Outage, first_at: float) -> int | None:
    for index, fault in enumerate(faults):
        if fault.part == outage.part and first_at <= fault.last_at + _SAME_FAULT_WITHIN_S:
            return index
    return len(faults) - 1 if len(faults) >= MAX_FAULTS else None


@dataclass(slots=True)
class FaultRecord:
    """How far a sandbox has been checked for faults, and whether its caller has heard of them.

    The faults themselves are in `SandboxInfo.platform_faults`.
    """

    created_at: float
    """When the sandbox was made, on the monotonic clock. No earlier outage can have touched it."""
    checked_until: float
    """Outages that ended before this moment, on the monotonic clock, have been judged."""
    unreported: str | None = None
    """The cause of the first fault that no call has raised yet."""
    readings: Readings = field(default_factory=Readings)

    def to_stored(self) -> dict[str, Any]:
        """Its form in the node's records. It is written only when an outage has been judged."""
        return {
            "checked_until": to_epoch(self.checked_until),
            "unreported": self.unreported,
            "readings": dataclasses.asdict(self.readings),
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any], created_at: float) -> Self:
        """Any field may be missing, as all are for a sandbox that has met no outage."""
        return cls(
            to_monotonic(created_at),
            to_monotonic(stored.get("checked_until", created_at)),
            stored.get("unreported"),
            from_wire(Readings, stored.get("readings", {})),
        )
