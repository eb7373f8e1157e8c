"""Gathers what a sandbox has tried: from its log, the gateway, its cgroups and its disk."""

import contextlib
from collections.abc import Sequence

import trio

from dsec.dsecd.core import tally
from dsec.dsecd.core.tally import Row
from dsec.dsecd.network.network import Network
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.lazyfs.layer_view import LayerView
from dsec.lazyfs.node_layers import NodeLayers
from dsec.lazyfs.snapshots import programs
from dsec.lazyfs.store.catalog import Image
from dsec.memory.kills import KillLedger
from dsec.memory.node_memory import NodeMemory
from libdsec.errors import DSecError
from libdsec.results import Event, from_wire

Traces = tuple[Sequence[str], Sequence[str]]
"""The limits that it has hit, and what it has changed among the system's programs."""


class Events:
    def __init__(self, layers: NodeLayers, memory: NodeMemory, network: Network) -> None:
        self._layers, self._memory, self._network = layers, memory, network
        self.unfinished: dict[str, trio.Event] = {}
        """For each sandbox that has ended, and whose last events are not in its log yet."""

    def traces(self, sandbox: Sandbox) -> Traces:
        """It blocks."""
        instance, changed = sandbox.instance, []
        limits = ["pids"] * instance.has_met_pids_limit()
        if KillLedger(self._memory.of(instance)).has_own_kills():
            limits.append("memory")
        if sandbox.info.reason == "disk_full" or (
            sandbox.info.disk_limit_mb and instance.is_disk_full()
        ):
            limits.append("disk")
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            changed = [] if sandbox.info.graded else programs.touched(instance.open_upper(stack))
        return limits, changed

    async def _of_the_image(self, sandbox: Sandbox, paths: Sequence[str]) -> list[str]:
        images = [from_wire(Image, fields) for fields in sandbox.setup.images]
        stack = await self._layers.stacks.acquire(images, lambda progress: None)
        try:
            return await trio.to_thread.run_sync(
                programs.of_the_image, LayerView(stack.folders), paths
            )
        finally:
            self._layers.stacks.release(stack, has_run=False)

    async def _rows(self, sandbox: Sandbox) -> list[Row]:
        sandbox.tally.flush()
        logged = (
            await trio.to_thread.run_sync(sandbox.trajectory.events) if sandbox.trajectory else []
        )
        return [*logged, *sandbox.unlogged_events]

    async def note(self, sandbox: Sandbox, traces: Traces) -> None:
        """Traces last, so each counts only once."""
        limits, changed = traces
        found = [("limit", each) for each in limits]
        if changed and sandbox.setup.images:
            found += (
                ("changed_program", each) for each in await self._of_the_image(sandbox, changed)
            )
        if found:
            known = {(row.kind, row.subject) for row in await self._rows(sandbox)}
            for kind, subject in found:
                if not {(kind, subject), (kind, tally.OTHERS)} & known:
                    sandbox.tally.note(kind, subject)

    async def look(self, sandbox: Sandbox) -> None:
        await self.note(sandbox, await trio.to_thread.run_sync(self.traces, sandbox))

    async def of_live(self, sandbox: Sandbox) -> list[Event]:
        await self.look(sandbox)
        of_network = await self._network.events(sandbox) if sandbox.setup.slot else []
        return tally.merge(of_network + await self._rows(sandbox))

    async def finish(self, sandbox: Sandbox, traces: Traces) -> None:
        try:
            if sandbox.setup.slot:
                for row in await self._network.leave(sandbox):
                    sandbox.write_event(row)
            with contextlib.suppress(DSecError, OSError, RuntimeError):
                await self.note(sandbox, traces)
            sandbox.tally.flush()
        finally:
            self.unfinished.pop(sandbox.info.id).set()
