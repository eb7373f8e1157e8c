"""Everything that exists once on a node, and that its sandboxes have to share."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping

import trio

from dsec.cpusched import placement
from dsec.dsecd.common.board import Board
from dsec.dsecd.config.node_config import Config
from dsec.dsecd.core.usage import ProjectUsage
from dsec.dsecd.disk.view import DiskView
from dsec.dsecd.host.admission import Admission
from dsec.dsecd.host.gpus import ShardGpus
from dsec.dsecd.host.images import Images
from dsec.dsecd.host.metrics import Metrics
from dsec.dsecd.host.state import StateDirectory
from dsec.dsecd.host.supervisor import SupervisorParts
from dsec.dsecd.host.volumes import Volumes
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.cgroups import CgroupTree
from dsec.memory.lending import Lender
from dsec.memory.node_memory import Candidate, NodeMemory


class Host:
    """The node's memory, CPUs, GPUs, disk and images, and the queue for them.

    A sandbox takes its share of these through one `Reservation`. What belongs to a single sandbox,
    such as its calls, its log and its timers, is not here.
    """

    def __init__(
        self,
        *,
        config: Config,
        state: StateDirectory,
        board: Board,
        cgroups: CgroupTree,
        supervisor: SupervisorParts,
        disk: DiskView,
        images: Images,
        volumes: Volumes,
        most_sandboxes: int,
        cleanups: contextlib.ExitStack,
    ) -> None:
        self.node_id = state.node_id
        self.labels = config.labels
        self.board = board
        self.role = role = board.role
        self.cgroups = cgroups
        self.disk = disk
        self.images = images
        self.volumes = volumes
        self.metrics = Metrics(is_on=config.metrics_address is not None)
        self.usage = ProjectUsage()
        self.gpus = ShardGpus(supervisor.gpus)
        self.ksm_scanner = supervisor.ksm_scanner

        self.memory = NodeMemory(cgroups, config.memory_mb and config.memory_mb << 20, board)
        cleanups.callback(self.memory.close)
        self.placer = placement.CpuPlacer(
            placement.numa_nodes(),
            config.narrow_cpus,
            cgroups.has_cpuset,
            start=(role.shard or 0) / role.shard_count,
        )
        self.admission = Admission(
            most_sandboxes, config.grader_places, self.memory, state.draining
        )

    def start_tasks(self, sandboxes: Mapping[str, Sandbox], nursery: trio.Nursery) -> None:
        """Begin to share out the host. A shard calls this once it has adopted its sandboxes."""

        def longest_idle_first() -> Iterator[Candidate]:
            for each in sorted(sandboxes.values(), key=Sandbox.last_used):
                yield Candidate(each.instance, functools.partial(Sandbox.is_busy, each))

        self.memory.set_kernel_limits()
        nursery.start_soon(Lender(self.memory, len(os.sched_getaffinity(0))).run)
        nursery.start_soon(self.memory.reclaim, longest_idle_first, nursery)
        nursery.start_soon(self.admission.run)
        if not self.role.is_alone:
            nursery.start_soon(self.board.run)
