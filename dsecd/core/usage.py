"""Whose work a request is, how much more its project may have, and what each project has here."""

import math
from collections import Counter
from typing import NamedTuple

from libdsec.errors import InvalidArgument, QuotaExceeded
from libdsec.projects import QUOTAS, ROOT


class Caller(NamedTuple):
    """A coordinator says this with each request. The defaults are for the node's own socket."""

    project: str = ROOT
    headroom: list[float] | None = None
    """What is left of each of the QUOTAS, which goes down as the request makes sandboxes."""
    may_refuse: bool = False
    """Another node may have room, so a create is not to wait for it here."""

    @property
    def has_memory_quota(self) -> bool:
        return self.headroom is not None and self.headroom[2] < math.inf


LOCAL = Caller()


def spend(caller: Caller, cores: float | None, memory_mb: int) -> None:
    if (left := caller.headroom) is None:
        return
    if cores is None and left[1] < math.inf:
        raise InvalidArgument(f"the project {caller.project} has a CPU quota; give cpu_cores_limit")
    needed = (1, cores or 0, memory_mb, 1)
    for name, has, needs in zip(QUOTAS, left, needed, strict=True):
        if needs > has + 1e-6:
            raise QuotaExceeded(
                f"the project {caller.project} or one above it is at its quota of {name}: "
                f"{max(0, has):g} left, and {needs:g} needed"
            )
    left[:] = (has - needs for has, needs in zip(left, needed, strict=True))


class Usage:
    """Creates that are under way count. Graders do not."""

    def __init__(self) -> None:
        self.headroom: dict[str, list[float] | None] = {}
        """As a coordinator last said, for rollouts' workers, whose creates pass none."""
        self._held: dict[str, tuple[str, int, int]] = {}
        self._sums: dict[str, list[int]] = {}
        self._created = Counter[str]()

    def add(self, sandbox_id: str, project: str, cores: float | None, memory_mb: int) -> None:
        self.remove(sandbox_id)
        self._held[sandbox_id] = held = (project, round((cores or 0) * 1000), memory_mb)
        self._count(*held, 1)
        self._created[project] += 1

    def remove(self, sandbox_id: str) -> None:
        if held := self._held.pop(sandbox_id, None):
            self._count(*held, -1)

    def _count(self, project: str, millicores: int, memory_mb: int, sign: int) -> None:
        sums = self._sums.setdefault(project, [0, 0, 0])
        for index, amount in enumerate((1, millicores, memory_mb)):
            sums[index] += sign * amount

    def project_of(self, sandbox_id: str) -> str | None:
        return self._held.get(sandbox_id, [None])[0]

    def report(self) -> dict[str, list[float]]:
        """In the order of the QUOTAS. The last number counts all creates since the daemon began."""
        return {
            project: [count, millicores / 1000, memory_mb, self._created[project]]
            for project, (count, millicores, memory_mb) in self._sums.items()
        }
