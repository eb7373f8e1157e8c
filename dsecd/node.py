"""The parts of a running node, as each request's handler is given them."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import trio

from dsec.dsecd.common.tasks import for_each
from dsec.dsecd.faults.judge import Judge
from dsec.dsecd.fncalls.functions import Functions
from dsec.dsecd.host.host import Host
from dsec.dsecd.host.replies import Replies
from dsec.dsecd.lifecycle.manager import Manager
from dsec.dsecd.network.network import Network
from dsec.dsecd.outcomes.outcomes import Outcomes
from dsec.dsecd.rollouts.registry import Rollouts
from dsec.dsecd.sandboxes.registry import Registry
from dsec.dsecd.shard import Report, Shard
from dsec.dsecd.trajectories.directory import Trajectories
from dsec.memory import ksm
from libdsec.results import NodeLoad

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Node:
    """Names the parts of a node. `assembly.py` builds them, and they do all the work.

    Each of the daemon's processes has one, with its own sandboxes. A supervisor's has none.
    """

    host: Host
    """What all sandboxes share: memory, CPUs, GPUs, the disk, images, and the queue for them."""
    sandboxes: Registry
    """Finds a sandbox by its id."""
    manager: Manager
    """Creates, pauses and ends sandboxes."""
    judge: Judge
    """Decides whether a platform fault has spoilt an outcome."""
    network: Network
    """Enforces sandboxes' network rules."""
    trajectories: Trajectories
    """The log of each sandbox's operations."""
    outcomes: Outcomes
    """How each sandbox has fared."""
    rollouts: Rollouts
    """The agent loops that run on the node."""
    functions: Functions
    """Runs function calls, which have no sandbox of their own."""
    replies: Replies
    """The saved replies to requests that must not be done twice."""
    nursery: trio.Nursery
    """For work that outlives the request which began it."""

    shards: Sequence[Shard]
    """In the supervisor, all the node's shards. In a shard, only itself."""

    async def on_each_shard(self, work: Callable[[Shard], Awaitable[T]]) -> list[T]:
        """Call `work` for all the shards at once, and return the results in their order."""
        if len(self.shards) == 1:
            return [await work(self.shards[0])]
        results: dict[int, T] = {}

        async def run(number: int) -> None:
            results[number] = await work(self.shards[number])

        await for_each(range(len(self.shards)), run, len(self.shards))
        return [results[number] for number in sorted(results)]

    async def report(self) -> Report:
        return Report.total(await self.on_each_shard(lambda shard: shard.report()))

    def load(self, report: Report) -> NodeLoad:
        """Say how full the node is."""
        memory = self.host.memory
        return NodeLoad(
            paused=report.paused,
            waiting=report.waiting,
            memory_bytes=memory.capacity,
            available_bytes=memory.read().available,
            swapped_bytes=memory.cgroup.swapped(),
            merged_bytes=ksm.saved_bytes() if self.host.ksm_scanner else 0,
            memory_pressure=memory.pressure(),
        )

    async def matches(
        self, prefix: str, project: str | None, *, is_rollout: bool
    ) -> list[tuple[str, bool]]:
        """Return up to two ids as `Shard.matches` does. Ended ones count only if no other does."""
        found = await self.on_each_shard(lambda shard: shard.matches(prefix, project, is_rollout))
        matches = [each for of_shard in found for each in of_shard]
        live: list[tuple[str, bool]] = [(name, is_there) for name, is_there in matches if is_there]
        return (live or matches)[:2]
