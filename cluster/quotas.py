"""Counts what each project uses, from the nodes' reports and this worker's creates since then."""

import functools
import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

from dsec.cluster.identity import PROJECTS, Record
from libdsec import projects
from libdsec.projects import QUOTAS

Amounts = Sequence[float]
"""A number for each of the QUOTAS, in their order: sandboxes, cores, MiB of memory, and creates."""

SANDBOXES = QUOTAS.index("sandboxes")
_CREATES = QUOTAS.index("creates_per_minute")
_NOTHING = (0, 0, 0, 0)
lineage = functools.lru_cache(maxsize=4096)(projects.lineage)


class Quotas:
    """Each project's usage and its limits. A project's usage counts for all projects above it.

    The count of creates is a leaky bucket, which drains at the project's `creates_per_minute`.
    """

    def __init__(self, records: Mapping[str, Record]) -> None:
        self._records = records
        self._used = defaultdict[str, list[float]](lambda: [0, 0, 0, 0])
        self._drained_at: dict[str, float] = {}

    def add(self, project: str, amounts: Amounts, sign: int = 1) -> None:
        """Add to the usage of the project and those above it. A `sign` of -1 subtracts."""
        for name in lineage(project):
            used = self._used[name]
            for index, amount in enumerate(amounts):
                used[index] += sign * amount

    def replace_report(
        self, old: Mapping[str, Amounts], new: Mapping[str, Amounts], *, count_creates: bool
    ) -> None:
        """Replace one node's old report of its projects' usage with its new one.

        A report has a running total of creates. Those in a daemon's first report may be old, so
        the caller passes False for `count_creates` then.
        """
        for project in old.keys() | new.keys():
            before = old.get(project, _NOTHING)
            after = new.get(project, _NOTHING)
            if before != after:
                change = [now - earlier for earlier, now in zip(before, after, strict=True)]
                change[_CREATES] = max(0, change[_CREATES]) if count_creates else 0
                self.add(project, change)

    def used(self, project: str) -> list[float]:
        """Return what the project and those below it use now, in the order of the QUOTAS."""
        used = self._used[project]
        now = time.monotonic()
        rate = self._limits(project).get(QUOTAS[_CREATES])
        elapsed_s = now - self._drained_at.get(project, -math.inf)
        drained = rate * elapsed_s / 60 if rate else math.inf
        self._drained_at[project] = now
        if used[_CREATES] > 0:
            used[_CREATES] = max(0, used[_CREATES] - drained)
        return used

    def count_sandboxes(self, project: str) -> int:
        """Return how many sandboxes the project and those below it have."""
        return round(self.used(project)[SANDBOXES])

    def _limits(self, project: str) -> dict[str, float]:
        limits: dict[str, float] = self._records.get(PROJECTS + project, {}).get("quotas", {})
        return limits

    def headroom(self, project: str) -> list[float] | None:
        """Return how much more the project may use, or None if no quota limits it."""
        headroom = None
        for name in lineage(project):
            if limits := self._limits(name):
                usage = zip(QUOTAS, self.used(name), strict=True)
                left = [limits.get(kind, math.inf) - used for kind, used in usage]
                headroom = list(map(min, headroom, left)) if headroom else left
        return headroom
