"""The parts of a running node, as each request's handler is given them."""

from dataclasses import dataclass

import trio

from dsec.dsecd.faults.judge import Judge
from dsec.dsecd.fncalls.functions import Functions
from dsec.dsecd.host.host import Host
from dsec.dsecd.host.replies import Replies
from dsec.dsecd.lifecycle.manager import Manager
from dsec.dsecd.network.network import Network
from dsec.dsecd.rollouts.registry import Rollouts
from dsec.dsecd.sandboxes.registry import Registry
from dsec.dsecd.trajectories.directory import Trajectories
from dsec.memory import ksm
from libdsec.results import NodeLoad


@dataclass(frozen=True, kw_only=True)
class Node:
    """Names the parts of a node. `daemon.py` builds them, and they do all the work."""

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
    rollouts: Rollouts
    """The agent loops that run on the node."""
    functions: Functions
    """Runs function calls, which have no sandbox of their own."""
    replies: Replies
    """The saved replies to requests that must not be done twice."""
    nursery: trio.Nursery
    """For work that outlives the request which began it."""

    def load(self) -> NodeLoad:
        """Report how full the node is. Any thread may call this."""
        memory = self.host.memory
        sandboxes = [*self.sandboxes.by_id.values()]
        return NodeLoad(
            paused=sum(each.info.state == "paused" for each in sandboxes),
            waiting=self.host.admission.waiting,
            memory_bytes=memory.capacity,
            available_bytes=memory.read().available,
            swapped_bytes=memory.cgroup.swapped(),
            merged_bytes=ksm.saved_bytes() if self.host.ksm_scanner else 0,
            memory_pressure=memory.pressure(),
        )
