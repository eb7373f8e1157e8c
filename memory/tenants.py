"""The users of the node's memory: containers, VMs, and the executors that run function calls."""

import contextlib
import itertools
import math
import os
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from dsec.memory.cgroup import MemoryCgroup
from dsec.memory.kills import KillLedger

_USUAL_OOM_SCORE = 500  # as in `_native/common/oom_score.h`
_HIGHEST_OOM_SCORE = 1000
_MAX_HOLDS_KEPT = 64
_MAX_READINGS = 8


class Occupant(Protocol):
    """What the node's memory needs of a container, a VM or an executor."""

    def cgroup(self, controller: str) -> Path: ...

    def processes(self) -> list[int]: ...


@dataclass(slots=True)
class Hold:
    """An interval in which a tenant was frozen, to wait for memory."""

    start: float
    is_in_a_call: bool
    """Whether a call was in flight when it began. If not, it held up work in the background."""
    end: float | None = None
    growth_ended_at: float | None = None
    """When the tenant stopped growing afterwards, whether at its own limit or short of it."""


class Tenant:
    """One user of the node's memory, with what the node's shortages have done to it.

    Times are on the monotonic clock.
    """

    __slots__ = (
        "_ledger",
        "_set_held",
        "_version",
        "holds",
        "is_busy",
        "is_paused",
        "kills_checked_at",
        "kills_seen",
        "largest_footprint",
        "limit",
        "occupant",
    )

    def __init__(
        self,
        occupant: Occupant,
        cgroup_version: int,
        limit: int,
        *,
        is_busy: Callable[[], bool],
        is_paused: Callable[[], bool],
        set_held: Callable[[bool], None],
    ) -> None:
        self.occupant, self.limit, self._version = occupant, limit, cgroup_version
        self.is_busy, self.is_paused, self._set_held = is_busy, is_paused, set_held
        self.holds: tuple[Hold, ...] = ()
        """Its latest holds, oldest first."""
        self.largest_footprint = 0
        """The most that it has been seen to hold while the node was short."""
        self.kills_seen = -1
        """The node's `KillCounter` when its ledger was last brought up to date."""
        self.kills_checked_at = 0.0  # an adopted one may have lost a process at any time
        self._ledger: KillLedger | None = None

    @property
    def cgroup(self) -> MemoryCgroup:
        return MemoryCgroup(self.occupant.cgroup("memory"), self._version)

    @property
    def ledger(self) -> KillLedger:
        self._ledger = self._ledger or KillLedger(self.cgroup)
        return self._ledger

    def losses(self) -> list[list[float]]:
        """Return `KillLedger.losses`. This reads nothing if it has never needed a ledger."""
        return self._ledger.losses if self._ledger else []

    def update_kills(self, kill_count: int, *, force: bool = False) -> None:
        """Bring the ledger up to date. `kill_count` is a fresh reading of the `KillCounter`."""
        now = time.monotonic()
        if force or kill_count != self.kills_seen:
            self.ledger.update(self.kills_checked_at, now)
        self.kills_seen, self.kills_checked_at = kill_count, now

    @property
    def is_accounted_for(self) -> bool:
        """Whether its kills have been looked up. An earlier daemon may have recorded its own."""
        return self.kills_seen >= 0

    def note_no_kills_until(self, moment: float) -> None:
        self.kills_checked_at = max(self.kills_checked_at, moment)

    @property
    def held_since(self) -> float | None:
        return self.holds[-1].start if self.holds and self.holds[-1].end is None else None

    def hold(self) -> None:
        """Freeze its processes, so that it takes no more memory."""
        if self.held_since is None:
            hold = Hold(time.monotonic(), self.is_busy())
            self.holds = (*self.holds, hold)[-_MAX_HOLDS_KEPT:]
            self._set_held(True)

    def release(self) -> None:
        if self.held_since is not None:
            self.holds[-1].end = time.monotonic()
            self._set_held(False)

    def _processes(self) -> list[int]:
        with contextlib.suppress(OSError):  # it may be gone by now
            return self.occupant.processes()
        return []

    def begin_growth(self) -> None:
        """Have the kernel pick its processes before any other sandbox's, should it have to kill.

        By size alone, the kernel would kill a bystander in place of many small processes.
        """
        self._set_oom_score(_HIGHEST_OOM_SCORE)

    def end_growth(self) -> None:
        """Release it, and undo `begin_growth`."""
        self.release()
        for hold in self.holds:
            hold.growth_ended_at = hold.growth_ended_at or time.monotonic()
        self._set_oom_score(_USUAL_OOM_SCORE)

    def _set_oom_score(self, score: int) -> None:
        for pid in self._processes():
            with contextlib.suppress(OSError):  # it has ended
                Path(f"/proc/{pid}/oom_score_adj").write_text(str(score))

    def kill_for_shortage(self) -> None:
        """Kill its processes, as the platform's fault. It is held, so their ids cannot change."""
        now = time.monotonic()
        self.ledger.note_loss(now, now)  # first, in case the daemon dies
        for pid in self._processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


class Tenants:
    """All of a node's tenants, by their occupants and by their limits."""

    def __init__(self) -> None:
        self.by_occupant: dict[object, Tenant] = {}
        self.expected = Counter[int]()
        """The limits of the creates that are under way."""
        self._by_limit: dict[int, dict[Tenant, None]] = {}

    def __iter__(self) -> Iterator[Tenant]:
        return iter(self.by_occupant.values())

    def add(self, tenant: Tenant) -> None:
        self.by_occupant[tenant.occupant] = tenant
        self._by_limit.setdefault(tenant.limit, {})[tenant] = None

    def remove(self, tenant: Tenant) -> None:
        del self.by_occupant[tenant.occupant]
        del self._by_limit[tenant.limit][tenant]
        if not self._by_limit[tenant.limit]:
            del self._by_limit[tenant.limit]

    def largest_limit(self) -> int:
        return max([0, *self._by_limit, *self.expected])

    def largest_need(self, negligible: int) -> int:
        """Return the most that any one may still take under its limit. Any thread may call this.

        A use of under `negligible` counts as none, so one reading is usually enough.
        """
        need, readings_left = max([0, *self.expected]), _MAX_READINGS
        for limit in sorted(self._by_limit, reverse=True):
            for tenant in [*itertools.islice(self._by_limit.get(limit, ()), _MAX_READINGS + 1)]:
                if limit <= need:
                    return need
                footprint = _footprint_over(tenant, negligible if readings_left else math.inf)
                need = max(need, limit - footprint)
                readings_left -= 1
        return need


def _footprint_over(tenant: Tenant, negligible: float) -> int:
    with contextlib.suppress(OSError):  # it may be gone by now
        if (cgroup := tenant.cgroup).used() > negligible:
            return cgroup.footprint()
    return 0
