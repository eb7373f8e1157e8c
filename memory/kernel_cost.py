"""Estimates the kernel's memory for sandboxes that it charges to no cgroup.

Each memory cgroup has 16 bytes, on each NUMA node, for each file system that the host has had at
one time. Every sandbox adds one such cgroup and five file systems, so the sum grows with the square
of the sandboxes.
"""

import bisect
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

_BYTES_FOR_EACH_PAIR = 16 * 5
_BYTES_FOR_EACH = 300 << 10
"""This is for its namespaces, mounts and cgroups, and for the stack of its aether."""
_LARGEST_SHARE = 1 / 4
"""The node takes no more sandboxes than would cost this share of the host's memory."""


@dataclass(frozen=True)
class KernelCost:
    """What sandboxes cost the kernel of one host."""

    host_bytes: int
    numa_nodes: int

    @classmethod
    def on_this_host(cls) -> Self:
        host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return cls(host_bytes, max(1, len([*Path("/sys/devices/system/node").glob("node[0-9]*")])))

    def of(self, sandboxes: int, peak: int) -> int:
        """Return the bytes for so many sandboxes, on a node that has had `peak` at one time."""
        return sandboxes * (_BYTES_FOR_EACH + _BYTES_FOR_EACH_PAIR * peak * self.numa_nodes)

    def most_sandboxes(self, wanted: int) -> int:
        """Return how many of the `wanted` sandboxes the host can afford."""
        affordable = self.host_bytes * _LARGEST_SHARE
        return bisect.bisect(range(1, wanted + 1), affordable, key=lambda n: self.of(n, n))
