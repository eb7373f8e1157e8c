"""Whose work a request is, how much more its project may have, and what each project has here."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from libdsec.errors import InvalidArgument, QuotaExceeded
from libdsec.projects import QUOTAS, ROOT

_ROUNDING_MARGIN = 1e-6


@dataclass(slots=True)
class Headroom:
    """What is left of each of a project's quotas. It is infinite where there is no quota.

    It goes down as requests make sandboxes. The fields are the `QUOTAS`, in their order.
    """

    sandboxes: float
    cpu_cores: float
    memory_mb: float
    creates_per_minute: float

    @classmethod
    def from_wire(cls, amounts: list[float] | None) -> "Headroom | None":
        """Decode a coordinator's list. It sends none for a project that has no quota at all."""
        return None if amounts is None else cls(*amounts)


class Caller(NamedTuple):
    """On whose behalf a request is made.

    A coordinator says this with each request. The defaults are for the node's own socket.
    """

    project: str = ROOT
    headroom: Headroom | None = None
    may_refuse: bool = False
    """Whether another node may have capacity, so that a create is not to wait for it here."""

    @property
    def has_memory_quota(self) -> bool:
        return self.headroom is not None and self.headroom.memory_mb < math.inf


LOCAL = Caller()


def spend(caller: Caller, cores: float | None, memory_mb: int) -> None:
    """Take one sandbox out of the caller's headroom, or raise QuotaExceeded and take nothing."""
    headroom = caller.headroom
    if headroom is None:
        return
    if cores is None and headroom.cpu_cores < math.inf:
        raise InvalidArgument(f"the project {caller.project} has a CPU quota; give cpu_cores_limit")
    cost = Headroom(sandboxes=1, cpu_cores=cores or 0, memory_mb=memory_mb, creates_per_minute=1)
    for quota in QUOTAS:
        left = getattr(headroom, quota)
        needed = getattr(cost, quota)
        if needed > left + _ROUNDING_MARGIN:
            raise QuotaExceeded(
                f"the project {caller.project} or one above it is at its quota of {quota}: "
                f"{max(0, left):g} left, and {needed:g} needed"
            )
    for quota in QUOTAS:
        setattr(headroom, quota, getattr(headroom, quota) - getattr(cost, quota))


class _Share(NamedTuple):
    """What one sandbox counts for."""

    project: str
    millicores: int
    memory_mb: int


@dataclass(slots=True)
class _Totals:
    sandboxes: int = 0
    millicores: int = 0
    memory_mb: int = 0
    creates: int = 0


class ProjectUsage:
    """Sums what each project has on this node, which coordinators need to enforce its quotas.

    Creates that are under way count. Graders do not.
    """

    def __init__(self) -> None:
        self.headroom: dict[str, Headroom | None] = {}
        """Each project's, as a coordinator last said. A worker's creates bring none, and use it."""
        self._shares: dict[str, _Share] = {}
        self._totals: dict[str, _Totals] = {}

    def add(self, sandbox_id: str, project: str, cores: float | None, memory_mb: int) -> None:
        """Count a sandbox, in place of whatever was counted under its id before."""
        self.remove(sandbox_id)
        share = _Share(project, round((cores or 0) * 1000), memory_mb)
        self._shares[sandbox_id] = share
        totals = self._totals.setdefault(project, _Totals())
        totals.sandboxes += 1
        totals.millicores += share.millicores
        totals.memory_mb += share.memory_mb
        totals.creates += 1

    def remove(self, sandbox_id: str) -> None:
        if share := self._shares.pop(sandbox_id, None):
            totals = self._totals[share.project]
            totals.sandboxes -= 1
            totals.millicores -= share.millicores
            totals.memory_mb -= share.memory_mb

    def project_of(self, sandbox_id: str) -> str | None:
        share = self._shares.get(sandbox_id)
        return share.project if share else None

    def report(self) -> dict[str, list[float]]:
        """Return each project's use, in the order of the `QUOTAS`.

        The last number counts all creates since the daemon started.
        """
        return {
            project: [totals.sandboxes, totals.millicores / 1000, totals.memory_mb, totals.creates]
            for project, totals in self._totals.items()
        }
