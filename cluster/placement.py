"""Chooses the node for a sandbox: of a few random nodes that can take it, the least loaded."""

import math
import operator
import random
from collections.abc import Collection
from typing import NamedTuple

from dsec.cluster.quotas import lineage
from dsec.cluster.watcher import WatchedNode, Watcher
from libdsec import memory_limits

CHOICES = 3
"""How many random nodes are compared."""
_WARM_LOAD_FACTOR = 1.03
"""A node that has the image wins with up to this many times the load, and two sandboxes more."""
_MAX_CACHED = 1024
_load_of = operator.attrgetter("load")


class Requirements(NamedTuple):
    """What a node must have to take a request. It is hashable, so that answers can be cached."""

    project: str
    backends: tuple[str, ...] = ("container",)
    gpus: int = 0
    labels: tuple[tuple[str, str], ...] = ()
    memory_mb: int = 0
    """The largest limit that was asked for. A default limit fits any node."""

    def describe(self) -> str:
        """Return the backend, the GPUs and the labels, in words for an error message."""
        text = f"the backend {self.backends[-1]}"
        if self.gpus:
            text += f", {self.gpus} GPUs"
        if self.labels:
            text += f", {dict(self.labels)}"
        return text


def fits(node: WatchedNode, requirements: Requirements) -> bool:
    """Return whether the node meets the requirements, whatever its health and its load."""
    abilities = node.abilities
    reserved_for = node.record.get("reserved_for")
    return (
        set(requirements.backends) <= set(abilities.get("backends", ()))
        and requirements.gpus <= abilities.get("gpus", 0)
        and requirements.memory_mb <= abilities.get("memory_mb", math.inf)
        and abilities.get("labels", {}).items() >= set(requirements.labels)
        and (reserved_for is None or reserved_for in lineage(requirements.project))
    )


class Placer:
    """Chooses among the watcher's nodes, and caches which are eligible until they change.

    A `pool` is the name of an overflow pool. None stands for the regular nodes, which are in none.
    """

    def __init__(self, watcher: Watcher, overflow_at: float) -> None:
        self._watcher = watcher
        self._overflow_at = overflow_at
        self._cached_version = -1
        self._eligible_lists: dict[tuple[Requirements, str | None], list[WatchedNode]] = {}
        self._eligible_sets: dict[tuple[Requirements, str | None], set[WatchedNode]] = {}
        self._unsatisfiable: dict[Requirements, bool] = {}
        self._pools: list[str] = []

    def _drop_stale_caches(self) -> None:
        cached = len(self._eligible_sets) + len(self._unsatisfiable)
        if self._cached_version != self._watcher.version or cached > _MAX_CACHED:
            self._cached_version = self._watcher.version
            self._eligible_lists = {}
            self._eligible_sets = {}
            self._unsatisfiable = {}
            self._pools = sorted({node.pool for node in self._watcher.up if node.pool is not None})

    @property
    def pools(self) -> list[str]:
        """The overflow pools that have a node up."""
        self._drop_stale_caches()
        return self._pools

    def eligible(self, requirements: Requirements, pool: str | None = None) -> list[WatchedNode]:
        """Return the pool's nodes that meet the requirements and take new sandboxes now."""
        self._drop_stale_caches()
        key = (requirements, pool)
        nodes = self._eligible_lists.get(key)
        if nodes is None:
            nodes = [
                node
                for node in self._watcher.up
                if node.is_admitted
                and not node.status["is_draining"]
                and node.pool == pool
                and fits(node, requirements)
            ]
            self._eligible_lists[key] = nodes
            self._eligible_sets[key] = set(nodes)
        return nodes

    def is_unsatisfiable(self, requirements: Requirements) -> bool:
        """Return whether no node would meet the requirements, even if all were up.

        A node that has never reported to this worker might meet any.
        """
        self._drop_stale_caches()
        if requirements not in self._unsatisfiable:
            nodes = self._watcher.nodes.values()
            might_fit = any(not node.abilities or fits(node, requirements) for node in nodes)
            self._unsatisfiable[requirements] = bool(nodes) and not might_fit
        return self._unsatisfiable[requirements]

    def check_memory(self, requirements: Requirements) -> None:
        """Raise InvalidArgument if the memory limit alone rules out every node, up or not."""
        without_memory = requirements._replace(memory_mb=0)
        if self.is_unsatisfiable(requirements) and not self.is_unsatisfiable(without_memory):
            nodes = (node for node in self._watcher.nodes.values() if fits(node, without_memory))
            largest_mb = max(node.abilities["memory_mb"] for node in nodes)
            raise memory_limits.too_large(requirements.memory_mb, largest_mb, "the largest node")

    def is_overflowing(self, requirements: Requirements) -> bool:
        """Return whether there are pools, and the eligible regular nodes are busy enough for it."""
        return bool(self.pools) and _mean_load(self.eligible(requirements)) >= self._overflow_at

    def mean_load(self) -> float:
        """Return the mean load of the regular nodes that are up. Any thread may call this."""
        return _mean_load([node for node in self._watcher.up if node.pool is None])

    def overflow_demand(self) -> float:
        """Return how many sandboxes the pools should have room for. Any thread may call this.

        Those are the ones that the pools have, and the regular nodes' excess over the threshold.
        """
        up = self._watcher.up
        excess = sum(
            (node.load - self._overflow_at) / node.load_per_sandbox
            for node in up
            if node.pool is None
        )
        return max(0, excess) + sum(node.sandboxes for node in up if node.pool is not None)

    def choose(
        self,
        requirements: Requirements,
        image: str | None,
        *,
        pool: str | None = None,
        exclude: Collection[WatchedNode] = (),
    ) -> WatchedNode | None:
        """Return a lightly loaded eligible node, or None. One that has the image is preferred."""
        nodes = self.eligible(requirements, pool)
        if exclude:
            nodes = [node for node in nodes if node not in exclude]
        if not nodes:
            return None
        best = _least_loaded_of_a_few(nodes, CHOICES)
        warm_name = f"{requirements.project} {image}".removesuffix(":latest")
        if warm_nodes := self._watcher.warm_nodes.get(warm_name):
            warm = _least_loaded_of_a_few(warm_nodes, 2)
            is_close = warm.load <= best.load * _WARM_LOAD_FACTOR + 2 * warm.load_per_sandbox
            if is_close and warm in self._eligible_sets[requirements, pool] and warm not in exclude:
                return warm
        return best


def _least_loaded_of_a_few(nodes: list[WatchedNode], count: int) -> WatchedNode:
    few = nodes if len(nodes) <= count else random.choices(nodes, k=count)
    return min(few, key=_load_of)


def _mean_load(nodes: list[WatchedNode]) -> float:
    """Return the nodes' mean load. Having no nodes counts as being full."""
    return sum(node.load for node in nodes) / len(nodes) if nodes else 1
