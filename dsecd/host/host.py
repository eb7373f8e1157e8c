"""Everything that exists once on a node, and that its sandboxes have to share."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping

import trio

from dsec.cpusched import classes, placement
from dsec.dsecd.config.node_config import Config
from dsec.dsecd.core.usage import ProjectUsage
from dsec.dsecd.disk.watch import DiskWatch
from dsec.dsecd.host.admission import Admission
from dsec.dsecd.host.gpus import Gpus
from dsec.dsecd.host.images import Images
from dsec.dsecd.host.metrics import Metrics
from dsec.dsecd.host.state import StateDirectory
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.cgroups import CgroupTree
from dsec.memory import ksm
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
        cgroups: CgroupTree,
        images: Images,
        metrics: Metrics,
        most_sandboxes: int,
        cleanups: contextlib.ExitStack,
    ) -> None:
        self.node_id = state.node_id
        self.labels = config.labels
        self.cgroups = cgroups
        self.images = images
        self.metrics = metrics
        self.usage = ProjectUsage()
        self.gpus = Gpus(config.cdi_dirs, config.gpu_shares, state.gpu)
        self.disk = DiskWatch(state.containers, config.disk_reserve_mb, images.layers.cache)

        self.memory = NodeMemory(cgroups, config.memory_mb and config.memory_mb << 20)
        cleanups.callback(self.memory.close)
        self.ksm_scanner = ksm.Scanner() if config.ksm else None
        if self.ksm_scanner:
            cleanups.callback(self.ksm_scanner.close)

        classes.set_up(cgroups)
        numa_nodes = placement.numa_nodes()
        has_cpuset = len(numa_nodes) > 1 and cgroups.offer("cpuset")
        self.placer = placement.CpuPlacer(numa_nodes, config.narrow_cpus, has_cpuset)

        self.admission = Admission(
            most_sandboxes, config.grader_places, self.memory, state.draining
        )

    def start_tasks(self, sandboxes: Mapping[str, Sandbox], nursery: trio.Nursery) -> None:
        """Begin to share out the host. Call this once the earlier sandboxes have been adopted."""

        def longest_idle_first() -> Iterator[Candidate]:
            for each in sorted(sandboxes.values(), key=Sandbox.last_used):
                yield Candidate(each.instance, functools.partial(Sandbox.is_busy, each))

        def is_ksm_in_use() -> bool:
            return any(each.info.ksm for each in sandboxes.values())

        self.images.layers.run()
        self.memory.set_kernel_limits()
        nursery.start_soon(Lender(self.memory, len(os.sched_getaffinity(0))).run)
        nursery.start_soon(self.memory.reclaim, longest_idle_first, nursery)
        if self.ksm_scanner:
            nursery.start_soon(self.ksm_scanner.tune, is_ksm_in_use)
        nursery.start_soon(self.admission.run)
