"""Spreads sandboxes over NUMA nodes, and over the CPUs within one."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dsec.isolation.backend import Instance
from dsec.isolation.cgroups import child_of_class

_NODES = Path("/sys/devices/system/node")


class CpuPlacement(NamedTuple):
    """Where a sandbox runs. `numa_node` is None unless it is confined to one of several."""

    numa_node: int | None = None
    cpus: Sequence[int] = ()
    """The CPUs that it may use. This is empty if it may use all of the host's."""


def numa_nodes() -> dict[int, list[int]]:
    """Return the host's NUMA nodes by number, each with the CPUs that the daemon may use."""
    allowed = os.sched_getaffinity(0)
    nodes = {
        int(node.name[4:]): sorted(allowed & {int(cpu.name[3:]) for cpu in node.glob("cpu[0-9]*")})
        for node in _NODES.glob("node[0-9]*")
    }
    usable = {number: cpus for number, cpus in sorted(nodes.items()) if cpus}
    return usable or {0: sorted(allowed)}


class CpuPlacer:
    """Gives each sandbox the least used NUMA node and, with `narrow`, its least used CPUs.

    Memory needs no placing: the kernel takes it from the node that asks, while that has any.
    """

    def __init__(
        self, nodes: dict[int, list[int]], narrow: bool, has_cpuset: bool, start: float = 0
    ) -> None:
        """Among equals, prefer the CPUs from the share `start` of all on.

        Each shard counts only its own sandboxes, so each has to start elsewhere.
        """
        self._nodes = nodes
        self._all = [cpu for cpus in nodes.values() for cpu in cpus]
        first = int(start * len(self._all))
        self._turn = {cpu: (index - first) % len(self._all) for index, cpu in enumerate(self._all)}
        self._numbers = sorted(nodes, key=lambda n: min(map(self._turn.__getitem__, nodes[n])))
        self._narrows = narrow
        self._has_cpuset = has_cpuset
        self._on_node: Counter[int | None] = Counter()
        self._on_cpu: Counter[int] = Counter()

    def choose(self, cores: float | None) -> CpuPlacement:
        """Choose a placement for a sandbox with that limit, and count it as used from now on.

        A sandbox whose limit fits in no NUMA node gets several.
        """
        wanted = math.ceil(cores or 0)
        fitting = [number for number in self._numbers if len(self._nodes[number]) >= wanted]
        number = None
        cpus = self._all
        if len(self._nodes) > 1 and fitting:
            number = min(fitting, key=lambda n: self._on_node[n] / len(self._nodes[n]))
            cpus = self._nodes[number]
        if self._narrows and wanted:
            least_used = sorted(cpus, key=lambda cpu: (self._on_cpu[cpu], self._turn[cpu]))
            cpus = sorted(least_used[:wanted])
        placement = CpuPlacement(number, cpus if len(cpus) < len(self._all) else ())
        self.count(placement, 1)
        return placement

    def count(self, placement: CpuPlacement, change: int) -> None:
        """Count a placement as used, with a `change` of 1, or as free again, with -1."""
        self._on_node[placement.numa_node] += change
        for cpu in placement.cpus:
            self._on_cpu[cpu] += change

    def apply(self, placement: CpuPlacement, instance: Instance) -> None:
        """Confine a sandbox to its placement. Call this before its first command."""
        if placement.numa_node is not None and self._has_cpuset:
            cpus = ",".join(map(str, self._nodes[placement.numa_node]))
            (child_of_class(instance.cgroup("cpuset")) / "cpuset.cpus").write_text(cpus)
        if placement.cpus:
            os.sched_setaffinity(instance.pid, placement.cpus)
