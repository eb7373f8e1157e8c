"""Which overflow pools have a create's image and layers, as the main store has them."""

import contextlib
import random
from dataclasses import dataclass, field

import trio

from dsec.cluster.placement import Needs, Placer
from dsec.cluster.watcher import Member
from libdsec.errors import DSecError

_FRESH_S, _TIMEOUT_S = 0.5, 5
_MOST_REMEMBERED = 4096

Names = tuple[str, ...]


@dataclass
class _Finding:
    began: float
    done: trio.Event = field(default_factory=trio.Event)
    pools: list[str] = field(default_factory=list)


async def _digests(members: list[Member], project: str, names: Names) -> object:
    with trio.move_on_after(_TIMEOUT_S), contextlib.suppress(DSecError):
        if upstream := members and random.choice(members).upstream:
            request = ("digests", bytes(16), {"names": names, "project": project})
            return (await upstream.call(request))[0]
    return None


class Overflow:
    def __init__(self, placer: Placer, nursery: trio.Nursery) -> None:
        self._placer, self._nursery = placer, nursery
        self._findings: dict[tuple[str, Names], _Finding] = {}

    async def pools_with(self, project: str, names: Names) -> list[str]:
        """A burst shares one inquiry."""
        finding, now = self._findings.get((project, names)), trio.current_time()
        if not finding or (finding.done.is_set() and now > finding.began + _FRESH_S):
            if len(self._findings) >= _MOST_REMEMBERED:
                self._findings.clear()
            finding = self._findings[project, names] = _Finding(now)
            self._nursery.start_soon(self._inquire, finding, project, names)
        await finding.done.wait()
        return finding.pools

    async def _inquire(self, finding: _Finding, project: str, names: Names) -> None:
        able, needs = self._placer.able, Needs(project)
        if wanted := await _digests(able(needs), project, names):
            for pool in self._placer.pools:
                if await _digests(able(needs, pool), project, names) == wanted:
                    finding.pools.append(pool)
        finding.done.set()
