"""Finds the overflow pools that can run a create.

An overflow pool is a set of nodes with a store of their own, which take creates while the other
nodes are busy. A pool can run a create only if its store has the same images as the main store.
"""

import contextlib
import random
from dataclasses import dataclass, field

import trio

from dsec.cluster.placement import Placer, Requirements
from dsec.cluster.upstream import NO_REQUEST_ID
from dsec.cluster.watcher import WatchedNode
from libdsec.errors import DSecError

_CACHE_LIFE_S = 0.5
_TIMEOUT_S = 5
_MAX_CACHED = 4096

ImageNames = tuple[str, ...]


@dataclass
class _Lookup:
    started_at: float
    done: trio.Event = field(default_factory=trio.Event)
    pools: list[str] = field(default_factory=list)


async def _digests(nodes: list[WatchedNode], project: str, names: ImageNames) -> object:
    """Ask one of the nodes for the images' digests. Return None if it cannot give them all."""
    upstream = random.choice(nodes).upstream if nodes else None
    if upstream:
        with trio.move_on_after(_TIMEOUT_S), contextlib.suppress(DSecError):
            arguments = {"names": names, "project": project}
            digests, _ = await upstream.call(("digests", NO_REQUEST_ID, arguments))
            return digests
    return None


class Overflow:
    """Compares the pools' stores with the main one. A burst of like creates shares one look-up."""

    def __init__(self, placer: Placer, nursery: trio.Nursery) -> None:
        self._placer = placer
        self._nursery = nursery
        self._lookups: dict[tuple[str, ImageNames], _Lookup] = {}

    async def pools_with(self, project: str, names: ImageNames) -> list[str]:
        """Return the pools in which these names stand for the same digests as in the main store."""
        lookup = self._lookups.get((project, names))
        now = trio.current_time()
        if not lookup or (lookup.done.is_set() and now > lookup.started_at + _CACHE_LIFE_S):
            if len(self._lookups) >= _MAX_CACHED:
                self._lookups.clear()
            lookup = self._lookups[project, names] = _Lookup(now)
            self._nursery.start_soon(self._look_up, lookup, project, names)
        await lookup.done.wait()
        return lookup.pools

    async def _look_up(self, lookup: _Lookup, project: str, names: ImageNames) -> None:
        requirements = Requirements(project)
        wanted = await _digests(self._placer.eligible(requirements), project, names)
        if wanted:
            for pool in self._placer.pools:
                nodes = self._placer.eligible(requirements, pool)
                if await _digests(nodes, project, names) == wanted:
                    lookup.pools.append(pool)
        lookup.done.set()
