"""The node's CPUs as a source of outages.

A busy node is no outage, since a timeout's clock stops while the program waits for a CPU. Only a
program that gets almost none is ended before it has had its time. It can bring that about itself,
by giving the CPU up whenever it gets one, so the node checks with a probe of its own.
"""

import contextlib
import math
import time

import trio

from dsec.cpusched import probe
from dsec.dsecd.faults.decision import Work
from dsec.dsecd.faults.outages import Effect, Outage
from dsec.isolation.cgroups import CgroupTree

STARVED = "it timed out after waiting for a CPU on a busy node"
_LEAST_SHARE = 1 / 20
_PROBE_HOLDS_FOR_S = 2


class CpuSource:
    """Says whether a class of sandboxes was starved of CPU time when some work of it timed out."""

    def __init__(self, cgroups: CgroupTree) -> None:
        self._cgroups = cgroups
        self._probing = trio.Lock()
        self._last_probes: dict[str, tuple[float, float]] = {}
        """For each class: when it was last probed, and the share of a CPU that the probe got."""

    async def outages(self, qos: str, starved: Work) -> list[Outage]:
        """Return an outage if a probe in the same QoS class gets almost no CPU time either."""
        async with self._probing:
            probed_at, share = self._last_probes.get(qos, (-math.inf, 0))
            if probed_at < starved.end - _PROBE_HOLDS_FOR_S:
                share = 0  # a node that cannot even start the probe is at fault
                with contextlib.suppress(OSError):
                    share = await probe.share_of_a_cpu(self._cgroups, qos)
                self._last_probes[qos] = (time.monotonic(), share)
        if share >= _LEAST_SHARE:
            return []
        return [Outage("cpu", STARVED, starved.start, starved.end, Effect.SLOW)]
