"""Tells the kernel's kills at a sandbox's own memory limit from those for the node's or the host's.

The kernel counts kills by the victim's cgroup, whichever limit was reached. Cgroup v2 also counts
the times that each cgroup ran out at its own limit, so any further kill came from outside. Cgroup
v1 has only a peak of use, so there a kill came from outside if the peak stayed under the limit.
"""

import contextlib
import dataclasses
import json
import math
import os
from dataclasses import dataclass, field

from dsec.memory.cgroup import MemoryCgroup

_ATTRIBUTE = "trusted.dsec.kills"
_FORMAT = 1
_MAX_INTERVALS = 8
_WHOLE_FILE = 1 << 14
_KILL_DELAY_S = 1
"""How long after running out the kernel may take to count the kill."""


class KillCounter:
    """A number that changes with every kill for memory on the node, and is cheap to read."""

    def __init__(self, node: MemoryCgroup) -> None:
        # Cgroup v1 does not add up its children's kills, so there the whole host's count serves.
        path = "/proc/vmstat" if node.is_v1 else node.directory / "memory.events"
        self._file = os.open(path, os.O_RDONLY)
        self._read_size = _WHOLE_FILE
        self.last_read = -1

    def close(self) -> None:
        os.close(self._file)

    def read(self) -> int:
        """Return the number. The kernel formats only as much of the file as is read."""
        text = os.pread(self._file, self._read_size, 0)
        _, _, rest = text.partition(b"\noom_kill ")
        number, is_whole, rest = rest.partition(b"\n")
        if not is_whole and self._read_size < _WHOLE_FILE:  # The lines before it have grown.
            self._read_size = _WHOLE_FILE
            return self.read()
        self._read_size = len(text) - len(rest) + 32
        self.last_read = int(number)
        return self.last_read


@dataclass
class _Totals:
    """What has been accounted for so far. Times are on the monotonic clock."""

    kills: dict[str, int] = field(default_factory=dict)
    """The counts that `MemoryCgroup.kills` last returned."""
    times_out_of_memory: int = 0
    """On v2, how often it had run out at its own limit."""
    times_at_limit: int = 0
    """On v2, how often it had had to reclaim at its own limit."""
    own_kill_at: float = -math.inf
    """When a kill at its own limit was last found."""
    reached_limit_at: float = -math.inf
    """When it was last found to have been at its limit."""
    losses: list[list[float]] = field(default_factory=list)
    """The start and the end of each latest interval in which it lost a process to a shortage."""


class KillLedger:
    """The account of one cgroup's kills.

    It is stored in an extended attribute of the cgroup. So it lasts exactly as long as the kernel's
    counters do, and a new daemon finds the kills that happened while none ran, and only those.
    """

    def __init__(self, cgroup: MemoryCgroup) -> None:
        self._cgroup = cgroup
        self._totals = _Totals()
        self._kill_expected_at = -math.inf
        """When it was last found so close to its limit that a kill may have been under way."""
        with contextlib.suppress(OSError):  # most cgroups have never had a kill
            stored = json.loads(os.getxattr(cgroup.directory, _ATTRIBUTE))
            if stored.pop("format") == _FORMAT:
                self._totals = _Totals(**stored)

    @property
    def losses(self) -> list[list[float]]:
        """The latest intervals in which a process was killed for a shortage outside the cgroup."""
        return self._totals.losses

    @property
    def reached_limit_at(self) -> float:
        """The last `update` that found that it had been at its own limit since the one before."""
        return self._totals.reached_limit_at

    @property
    def own_kill_at(self) -> float:
        """The last `update` that found a kill at its own limit."""
        return self._totals.own_kill_at

    def has_own_kills(self) -> bool:
        """Say whether a process was ever killed at its own limit, without updating the ledger."""
        if self.own_kill_at > -math.inf:
            return True
        with contextlib.suppress(OSError):  # it may be gone by now
            return self._new_kills(self._cgroup.kills()) > 0 and self._explained_kills() > 0
        return False

    def note_loss(self, start: float, end: float) -> None:
        """Record a loss that the kernel's counters do not show, such as a kill by the daemon."""
        self._add_loss(start, end)
        self._save()

    def update(self, unchanged_until: float, now: float) -> None:
        """Account for the kills since `unchanged_until`, when there are known to have been none."""
        with contextlib.suppress(OSError):  # it may be gone by now
            self._update(unchanged_until, now)

    def _update(self, unchanged_until: float, now: float) -> None:
        cgroup, totals = self._cgroup, self._totals
        # A cgroup runs out first, and the kill is counted later. So its own limit is looked at both
        # before and after the kills are, and no kill is ever seen without its cause.
        times_out_of_memory = 0 if cgroup.is_v1 else cgroup.times_out_of_memory()
        explained = self._explained_kills()
        is_nearly_full = explained > 0 and cgroup.footprint() > cgroup.limit() * 3 // 4
        if explained and cgroup.is_v1:
            cgroup.reset_peak()
        kills = cgroup.kills()
        new_kills = self._new_kills(kills)
        if new_kills:
            explained = max(explained, self._explained_kills())
        times_at_limit = 0 if cgroup.is_v1 else cgroup.times_at_limit()
        has_reached_limit = explained > 0 or times_at_limit > totals.times_at_limit
        if not has_reached_limit and not new_kills:
            return

        totals.times_at_limit = times_at_limit
        if has_reached_limit:
            totals.reached_limit_at = now
        if self._kill_expected_at > unchanged_until - _KILL_DELAY_S:
            explained += 1
        if new_kills > explained:
            self._add_loss(unchanged_until, now)
        if new_kills and explained:
            totals.own_kill_at = now
        totals.kills, totals.times_out_of_memory = kills, times_out_of_memory
        if is_nearly_full:
            self._kill_expected_at = now
        self._save()

    def _new_kills(self, kills: dict[str, int]) -> int:
        return sum(count - self._totals.kills.get(name, 0) for name, count in kills.items())

    def _explained_kills(self) -> float:
        """Return how many kills its own limit can have caused since the last update."""
        if self._cgroup.is_v1:
            return math.inf if self._cgroup.has_peaked_at_limit() else 0
        return self._cgroup.times_out_of_memory() - self._totals.times_out_of_memory

    def _add_loss(self, start: float, end: float) -> None:
        self._totals.losses = [*self._totals.losses, [start, end]][-_MAX_INTERVALS:]

    def _save(self) -> None:
        text = json.dumps({"format": _FORMAT, **dataclasses.asdict(self._totals)})
        with contextlib.suppress(OSError):  # it may be gone by now
            os.setxattr(self._cgroup.directory, _ATTRIBUTE, text.encode())
