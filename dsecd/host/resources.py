"""The node's memory, CPUs and GPUs, as its sandboxes share them."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping

import trio

from dsec.cpusched import classes, placement
from dsec.dsecd.config.node_config import Config
from dsec.dsecd.host.gpus import Gpus
from dsec.dsecd.sandboxes.pausing import Pauser
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.backend import Instance
from dsec.isolation.cgroups import CgroupTree
from dsec.memory import ksm
from dsec.memory.lending import Lender
from dsec.memory.node_memory import Candidate, NodeMemory
from libdsec.errors import Unavailable


class Resources:
    def __init__(
        self,
        config: Config,
        cgroups: CgroupTree,
        gpus: Gpus,
        nursery: trio.Nursery,
        stack: contextlib.ExitStack,
    ) -> None:
        self.gpus = gpus
        self.most_stalled_share = config.most_stalled_share
        self.memory = NodeMemory(cgroups, config.memory_mb and config.memory_mb << 20)
        stack.callback(self.memory.close)
        self.pauser = Pauser(self.memory, nursery, prefetches=config.prefetch_on_resume)
        self.scanner = (
            stack.enter_context(contextlib.closing(ksm.Scanner())) if config.ksm else None
        )
        classes.set_up(cgroups)
        nodes = placement.numa_nodes()
        has_cpuset = len(nodes) > 1 and cgroups.offer("cpuset")
        self.placer = placement.Placer(nodes, config.narrow_cpus, has_cpuset)
        self._nursery = nursery

    def run(self, sandboxes: Mapping[str, Sandbox]) -> None:
        def longest_idle_first() -> Iterator[Candidate]:
            for each in sorted(sandboxes.values(), key=Sandbox.last_used):
                yield Candidate(each.instance, functools.partial(Sandbox.is_busy, each))

        self.memory.set_kernel_limits()
        self._nursery.start_soon(Lender(self.memory, len(os.sched_getaffinity(0))).run)
        self._nursery.start_soon(self.memory.reclaim, longest_idle_first, self._nursery)
        if self.scanner:
            tune = self.scanner.tune
            self._nursery.start_soon(tune, lambda: any(s.info.ksm for s in sandboxes.values()))

    def add_sandbox(self, sandbox: Sandbox) -> None:
        """Count its memory limit among those that the node has to be able to deliver."""
        machine = sandbox.machine
        self.memory.add_tenant(
            sandbox.instance,
            machine.hardware.most_host_bytes if machine else sandbox.info.memory_limit_mb << 20,
            set_held=(
                machine.set_held if machine else functools.partial(self.pauser.set_held, sandbox)
            ),
            is_busy=sandbox.is_busy,
            is_paused=lambda: sandbox.info.state == "paused",
        )

    def settle(self, instance: Instance, place: placement.Place, qos: str, uses_ksm: bool) -> None:
        """For a new sandbox, before its first command."""
        try:
            self.placer.apply(place, instance)
        except OSError as error:
            raise Unavailable(f"cannot give the sandbox its CPUs: {error}") from None
        if qos == "latency_sensitive":
            classes.keep_cores_apart(instance.pid)
        if uses_ksm and self.scanner:
            self.scanner.note_new_sandbox()
