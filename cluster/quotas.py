"""What each project uses, by the nodes' reports and by this worker's own creates since then."""

import functools
import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

from dsec.cluster.identity import PROJECTS, Record
from libdsec import projects
from libdsec.projects import QUOTAS

Amounts = Sequence[float]
"""In the order of the QUOTAS."""

_NOTHING = (0, 0, 0, 0)
_CREATES = 3
lineage = functools.lru_cache(maxsize=4096)(projects.lineage)


class Quotas:
    """A project's use counts for all above it. Its count of creates drains at its rate."""

    def __init__(self, records: Mapping[str, Record]) -> None:
        self._records = records
        self._used = defaultdict[str, list[float]](lambda: [0, 0, 0, 0])
        self._drained_at: dict[str, float] = {}

    def add(self, project: str, amounts: Amounts, sign: int = 1) -> None:
        for each in lineage(project):
            used = self._used[each]
            for index, amount in enumerate(amounts):
                used[index] += sign * amount

    def replace(
        self, old: Mapping[str, Amounts], new: Mapping[str, Amounts], is_first: bool
    ) -> None:
        """A node's report. Of its `is_first`, the creates may be old."""
        for project in old.keys() | new.keys():
            before, now = old.get(project, _NOTHING), new.get(project, _NOTHING)
            if before != now:
                change = [b - a for a, b in zip(before, now, strict=True)]
                change[_CREATES] = 0 if is_first else max(0, change[_CREATES])
                self.add(project, change)

    def used(self, project: str) -> list[float]:
        used, now = self._used[project], time.monotonic()
        rate = self._limits(project).get(QUOTAS[_CREATES])
        drained = rate * (now - self._drained_at.get(project, -1e18)) / 60 if rate else math.inf
        self._drained_at[project] = now
        if used[_CREATES] > 0:
            used[_CREATES] = max(0, used[_CREATES] - drained)
        return used

    def _limits(self, project: str) -> dict[str, float]:
        return self._records.get(PROJECTS + project, {}).get("quotas", {})  # type: ignore[no-any-return]

    def headroom(self, project: str) -> list[float] | None:
        """None if nothing limits it."""
        left = None
        for each in lineage(project):
            if limits := self._limits(each):
                own = (
                    limits.get(k, math.inf) - x
                    for k, x in zip(QUOTAS, self.used(each), strict=True)
                )
                left = [*map(min, left, own)] if left else [*own]
        return left
