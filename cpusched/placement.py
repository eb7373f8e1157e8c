"""Spreads sandboxes over NUMA nodes, and over the CPUs within one."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dsec.isolation.backend import Instance

_NODES = Path("/sys/devices/system/node")


class Place(NamedTuple):
    numa_node: int | None = None
    cpus: Sequence[int] = ()
    """Empty for all the host's."""


def numa_nodes() -> dict[int, list[int]]:
    """With the CPUs of each that the daemon may use."""
    allowed = os.sched_getaffinity(0)
    nodes = {
        int(node.name[4:]): sorted(allowed & {int(cpu.name[3:]) for cpu in node.glob("cpu[0-9]*")})
        for node in _NODES.glob("node[0-9]*")
    }
    return {number: cpus for number, cpus in sorted(nodes.items()) if cpus} or {0: sorted(allowed)}


class Placer:
    """Memory follows: the kernel takes it from the node that asks, while that has any."""

    def __init__(self, nodes: dict[int, list[int]], narrow: bool, has_cpuset: bool) -> None:
        self._nodes = nodes
        self._all = [cpu for cpus in nodes.values() for cpu in cpus]
        self._narrows = narrow
        self._has_cpuset = has_cpuset
        self._on_node: Counter[int | None] = Counter()
        self._on_cpu: Counter[int] = Counter()

    def choose(self, cores: float | None) -> Place:
        """It counts from now on. One whose limit fits in no NUMA node gets several."""
        wanted = math.ceil(cores or 0)
        fitting = [number for number, cpus in self._nodes.items() if len(cpus) >= wanted]
        number, cpus = None, self._all
        if len(self._nodes) > 1 and fitting:
            number = min(fitting, key=lambda n: self._on_node[n] / len(self._nodes[n]))
            cpus = self._nodes[number]
        if self._narrows and wanted:
            cpus = sorted(sorted(cpus, key=self._on_cpu.__getitem__)[:wanted])
        self.count(place := Place(number, cpus if len(cpus) < len(self._all) else ()), 1)
        return place

    def count(self, place: Place, change: int) -> None:
        self._on_node[place.numa_node] += change
        for cpu in place.cpus:
            self._on_cpu[cpu] += change

    def apply(self, place: Place, instance: Instance) -> None:
        """Before its first command."""
        if place.numa_node is not None and self._has_cpuset:
            cpus = ",".join(map(str, self._nodes[place.numa_node]))
            (instance.cgroup("cpuset").parent / "cpuset.cpus").write_text(cpus)
        if place.cpus:
            os.sched_setaffinity(instance.pid, place.cpus)
