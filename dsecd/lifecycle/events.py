"""Gathers what a sandbox has tried: from its log, the gateway, its cgroups and its disk."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.core import tally
from dsec.dsecd.core.tally import Row
from dsec.dsecd.network.network import Network
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.lazyfs.layer_view import LayerView
from dsec.lazyfs.node_layers import NodeLayers
from dsec.lazyfs.snapshots import programs
from dsec.memory.kills import KillLedger
from dsec.memory.node_memory import NodeMemory
from libdsec.errors import DSecError
from libdsec.results import Event


class Traces(NamedTuple):
    """What a sandbox's cgroups and disk show that it has done."""

    limits_hit: Sequence[str] = ()
    changed_paths: Sequence[str] = ()
    """What it has changed in the directories that hold the system's programs."""
    memory_peak_bytes: int | None = None


class Events:
    """Collects a sandbox's events from the places where they are noticed, and writes them down."""

    def __init__(self, layers: NodeLayers, memory: NodeMemory, network: Network) -> None:
        self._layers = layers
        self._memory = memory
        self._network = network
        self.unfinished: dict[str, trio.Event] = {}
        """An event for each ended sandbox, which is set when its last events are in its log."""

    def read_traces(self, sandbox: Sandbox) -> Traces:
        """Look at a sandbox's cgroups and its changes. This blocks."""
        instance = sandbox.instance
        limits = []
        if instance.has_met_pids_limit():
            limits.append("pids")
        if KillLedger(self._memory.of(instance)).has_own_kills():
            limits.append("memory")
        if sandbox.info.reason == "disk_full" or (
            sandbox.info.disk_limit_mb and instance.is_disk_full()
        ):
            limits.append("disk")
        changed: Sequence[str] = ()
        if instance.host_processes and not sandbox.info.graded:
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                changed = programs.touched(instance.host_processes.open_upper(stack))
        peak = None
        if instance.host_processes and sandbox.info.job and not sandbox.info.graded:
            with contextlib.suppress(OSError):
                peak = instance.host_processes.memory_peak_bytes()
        return Traces(limits, changed, peak)

    async def look(self, sandbox: Sandbox) -> None:
        """Add the events that a sandbox's traces show by now."""
        await self._note(sandbox, await run_blocking(self.read_traces, sandbox))

    async def of_live(self, sandbox: Sandbox) -> list[Event]:
        """Return all the events of a sandbox that is running."""
        await self.look(sandbox)
        of_network = await self._network.events(sandbox) if sandbox.setup.slot else []
        return tally.merge(of_network + await self._rows(sandbox))

    async def finish(self, sandbox: Sandbox, traces: Traces) -> None:
        """Take an ended sandbox off the network, and write its last events to its log."""
        try:
            if sandbox.setup.slot or self._network.is_being_changed(sandbox):
                for row in await self._network.leave(sandbox):
                    sandbox.write_event(row)
            with contextlib.suppress(DSecError, OSError):
                await self._note(sandbox, traces)
            sandbox.tally.flush()
        finally:
            self.unfinished.pop(sandbox.info.id).set()

    async def _note(self, sandbox: Sandbox, traces: Traces) -> None:
        """Add an event for each trace that has none yet, since a trace is seen at every look."""
        found = [("limit", each) for each in traces.limits_hit]
        if traces.changed_paths:
            changed = await self._programs_of_the_image(sandbox, traces.changed_paths)
            found += [("changed_program", each) for each in changed]
        if found:
            known = {(row.kind, row.subject) for row in await self._rows(sandbox)}
            for kind, subject in found:
                if (kind, subject) not in known and (kind, tally.OTHERS) not in known:
                    sandbox.tally.note(kind, subject)

    async def _programs_of_the_image(self, sandbox: Sandbox, paths: Sequence[str]) -> list[str]:
        stacks = self._layers.stacks
        stack = await stacks.acquire(sandbox.setup.found_images(), lambda progress: None)
        try:
            return await run_blocking(programs.of_the_image, LayerView(stack.directories), paths)
        finally:
            stacks.release(stack, has_run=False)

    async def _rows(self, sandbox: Sandbox) -> list[Row]:
        sandbox.tally.flush()
        logged = await run_blocking(sandbox.trajectory.events) if sandbox.trajectory else []
        return [*logged, *sandbox.unlogged_events]
