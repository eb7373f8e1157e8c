"""Which node gets a sandbox: of a few that can take it, the least loaded."""

import math
import random
from collections.abc import Collection
from typing import Any, NamedTuple

from dsec.cluster.quotas import lineage
from dsec.cluster.watcher import Member, Watcher
from libdsec import memory_limits

CHOICES = 3
_CLOSE = 1.03
"""A node that has the image may have this many times the load, and two sandboxes more."""
_MOST_REMEMBERED = 1024


class Needs(NamedTuple):
    project: str
    backends: tuple[str, ...] = ("container",)
    gpus: int = 0
    labels: tuple[tuple[str, str], ...] = ()
    memory_mb: int = 0
    """The largest limit that was asked for. A default limit fits any node."""


def fits(member: Member, needs: Needs) -> bool:
    """Whatever its health and its load."""
    has, reserved_for = member.abilities, member.record.get("reserved_for")
    return (
        {*needs.backends} <= {*has.get("backends", ())}
        and needs.gpus <= has.get("gpus", 0)
        and needs.memory_mb <= has.get("memory_mb", math.inf)
        and has.get("labels", {}).items() >= {*needs.labels}
        and (reserved_for is None or reserved_for in lineage(needs.project))
    )


class Placer:
    def __init__(self, watcher: Watcher, overflow_at: float) -> None:
        self._watcher, self._overflow_at = watcher, overflow_at
        self._version = -1
        self._able: dict[tuple[Needs, str | None], dict[Member, None]] = {}
        self._lists: dict[tuple[Needs, str | None], list[Member]] = {}
        self._pools: list[str] = []
        self._hopeless: dict[Needs, bool] = {}

    def _catch_up(self) -> None:
        remembered = len(self._able) + len(self._hopeless)
        if self._version != self._watcher.version or remembered > _MOST_REMEMBERED:
            self._version, self._able, self._lists = self._watcher.version, {}, {}
            self._hopeless = {}
            self._pools = sorted({each.pool for each in self._watcher.up if each.pool is not None})

    @property
    def pools(self) -> list[str]:
        self._catch_up()
        return self._pools

    def able(self, needs: Needs, pool: str | None = None) -> list[Member]:
        """Those that take new sandboxes now."""
        self._catch_up()
        if (found := self._lists.get(key := (needs, pool))) is None:
            ready = (x for x in self._watcher.up if x.is_admitted and not x.status["is_draining"])
            found = self._lists[key] = [x for x in ready if x.pool == pool and fits(x, needs)]
            self._able[key] = dict.fromkeys(found)
        return found

    def is_hopeless(self, needs: Needs) -> bool:
        """No node could take it, even if all were up."""
        self._catch_up()
        if needs not in self._hopeless:
            members = self._watcher.members.values()
            could = any(not each.abilities or fits(each, needs) for each in members)
            self._hopeless[needs] = bool(members) and not could
        return self._hopeless[needs]

    def check_memory(self, needs: Needs) -> None:
        """Raise InvalidArgument if only its memory limit keeps it from every node, up or not."""
        otherwise = needs._replace(memory_mb=0)
        if self.is_hopeless(needs) and not self.is_hopeless(otherwise):
            members = (each for each in self._watcher.members.values() if fits(each, otherwise))
            most_mb = max(each.abilities["memory_mb"] for each in members)
            raise memory_limits.too_large(needs.memory_mb, most_mb, "the largest node")

    def use(self, needs: Needs) -> float:
        """Of the nodes that are not for overflow."""
        able = self.able(needs)
        return sum(each.load for each in able) / len(able) if able else 1

    def use_of_all(self) -> float:
        """It may be called from any thread, as `demand` may."""
        loads = [each.load for each in self._watcher.up if each.pool is None]
        return sum(loads) / len(loads) if loads else 1

    def is_overflowing(self, needs: Needs) -> bool:
        return bool(self.pools) and self.use(needs) >= self._overflow_at

    def demand(self) -> float:
        """In sandboxes: what the overflow pools have, and what the other nodes have too many."""
        own = [each for each in self._watcher.up if each.pool is None]
        excess = sum((each.load - self._overflow_at) / each.load_of_one for each in own)
        return max(0, excess) + sum(x.sandboxes for x in self._watcher.up if x.pool is not None)

    def choose(
        self, needs: Needs, image: Any, pool: str | None = None, but: Collection[Member] = ()
    ) -> Member | None:
        able = self.able(needs, pool)
        if but:
            able = [each for each in able if each not in but]
        if not able:
            return None
        few = able if len(able) <= CHOICES else random.choices(able, k=CHOICES)
        best = min(few, key=_load_of)
        if holders := self._watcher.holders.get(f"{needs.project} {image}".removesuffix(":latest")):
            warm = min(holders if len(holders) <= 2 else random.choices(holders, k=2), key=_load_of)
            is_close = warm.load <= best.load * _CLOSE + 2 * warm.load_of_one
            if is_close and warm in self._able[needs, pool] and warm not in but:
                return warm
        return best


def _load_of(member: Member) -> float:
    return member.load
