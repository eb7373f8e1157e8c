"""How far a sandbox has been checked for platform faults. `dsecd/faults` keeps it up to date."""

import dataclasses
import time
from dataclasses import dataclass, field
from typing import Any, Self

from libdsec.results import from_wire


def to_epoch(moment: float) -> float:
    """Convert a time on the monotonic clock to seconds since the epoch."""
    return moment + time.time() - time.monotonic()


def to_monotonic(moment: float) -> float:
    return moment - time.time() + time.monotonic()


@dataclass(slots=True)
class Readings:
    """The kernel's counters for one subject, as they stood when they were last read.

    They are read only once something has gone wrong, so a rise may be older than the outage.
    """

    io_waited_us: int = 0
    refused_forks: int = 0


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
            # A conversion between the clocks is off by microseconds, which is enough to report the
            # last outage again. The monotonic clock lasts as long as the sandbox stays on its host.
            "checked_until_monotonic": self.checked_until,
            "unreported": self.unreported,
            "readings": dataclasses.asdict(self.readings),
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any], created_at: float) -> Self:
        """Any field may be missing, as all are for a sandbox that has met no outage."""
        checked_until = stored.get("checked_until_monotonic")
        if checked_until is None:
            checked_until = to_monotonic(stored.get("checked_until", created_at))
        return cls(
            to_monotonic(created_at),
            checked_until,
            stored.get("unreported"),
            from_wire(Readings, stored.get("readings", {})),
        )
