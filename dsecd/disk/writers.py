"""One shard's sandboxes, as the search for what is filling the node's disk sees and treats them."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import trio

from dsec.dsecd.common.blocking import run_blocking, run_cleanup
from dsec.dsecd.disk.gauge import BYTES, ENTRIES, FULL, Amounts, DiskGauge
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.backend import Instance
from libdsec.results import Fault

_LONGEST_FREEZING_S = 0.2
_LONGEST_KILLING_S = 10
_HARMLESS_FREEZE_S = 1


@dataclass(frozen=True, slots=True)
class Suspect:
    """What the search needs to know of one sandbox. Two with the same id are equal."""

    id: str
    created_at: float = field(compare=False)
    free_at_start: Sequence[float] = field(compare=False)
    has_limit: bool = field(compare=False)
    idle_s: float = field(compare=False)
    """How long it had gone unused when it was listed. This is negative if it was in use."""
    relatives: frozenset[str] = field(compare=False)
    """The ids of the sandboxes that one agent's work runs in: its group, and any graded."""

    @classmethod
    def of(cls, sandbox: Sandbox) -> "Suspect":
        info = sandbox.info
        relatives = [each.info.id for each in sandbox.members]
        return cls(
            id=info.id,
            created_at=info.created_at,
            free_at_start=sandbox.setup.free_at_start,
            has_limit=sandbox.has_disk_limit,
            idle_s=trio.current_time() - sandbox.last_used(),
            relatives=frozenset(filter(None, [*relatives, info.graded])),
        )


async def _wait_until_frozen(instance: Instance) -> bool:
    """Wait a little for a freeze to take hold, and return whether it has."""
    with trio.move_on_after(_LONGEST_FREEZING_S) as scope, contextlib.suppress(OSError):
        while not instance.is_frozen():
            await trio.sleep(0.005)
    return not scope.cancelled_caught


async def _may_hide_files(sandbox: Sandbox, gauge: DiskGauge, kind: int, is_frozen: bool) -> bool:
    """Return whether a sandbox may hold space that no measurement can see."""
    instance = sandbox.instance
    processes = instance.host_processes
    if processes is None or sandbox.has_disk_limit:
        return False
    with contextlib.suppress(OSError):  # it has gone
        # Too many things can hold an empty file or directory for there to be signs of them all.
        if kind == ENTRIES and gauge.look() < FULL:
            return bool(instance.processes())
        if (await run_cleanup(processes.find_deleted_files)).may_be_more:
            return True
        # A write that is under way holds its file, even a closed one, and no freeze stops it.
        if is_frozen and not instance.is_frozen():
            written = await run_cleanup(processes.bytes_written)
            return written >= gauge.reserve[BYTES] and not await _wait_until_frozen(instance)
    return False


async def measure_frozen(sandbox: Sandbox, gauge: DiskGauge, kind: int) -> tuple[float, bool]:
    """Return what one container holds, and whether it may hide more, and look at the disk.

    The container is frozen meanwhile, so that it cannot give its space back only for the
    measurement.
    """
    instance = sandbox.instance
    instance.freeze(True)
    try:
        await _wait_until_frozen(instance)
        held = (await run_blocking(sandbox.disk_usage, sandbox.setup.volumes))[kind]
        may_hide_files = await _may_hide_files(sandbox, gauge, kind, is_frozen=True)
        gauge.look()
    finally:
        instance.freeze(False)
    return held, may_hide_files


class Writers:
    """Lists, freezes, measures and ends one shard's sandboxes, for the supervisor's `DiskWatch`.

    A sandbox that has gone by the time that it is asked about holds nothing.
    """

    def __init__(
        self, sandboxes: Mapping[str, Sandbox], gauge: DiskGauge, is_cleaning: Callable[[], bool]
    ) -> None:
        self._sandboxes = sandboxes
        self._gauge = gauge
        self._is_cleaning = is_cleaning
        self._frozen_since: dict[Sandbox, float] = {}
        self._delayed: set[str] = set()

    async def suspects(self) -> list[Suspect]:
        """Return the sandboxes that have not ended."""
        return [Suspect.of(each) for each in self._sandboxes.values() if each.info.state != "ended"]

    def freeze(self, sandbox_id: str) -> None:
        sandbox = self._sandboxes.get(sandbox_id)
        if sandbox and sandbox not in self._frozen_since:
            self._frozen_since[sandbox] = time.monotonic()
            sandbox.instance.freeze(True)

    def freeze_all(self) -> None:
        for sandbox in sorted(self._sandboxes.values(), key=Sandbox.last_used, reverse=True):
            self.freeze(sandbox.info.id)

    def thaw(self, sandbox_id: str) -> None:
        if (sandbox := self._sandboxes.get(sandbox_id)) in self._frozen_since:
            assert sandbox
            self._thaw(sandbox)

    def _thaw(self, sandbox: Sandbox) -> None:
        sandbox.instance.freeze(False)
        if time.monotonic() - self._frozen_since.pop(sandbox) >= _HARMLESS_FREEZE_S:
            self._delayed.add(sandbox.info.id)

    async def thaw_all(self) -> set[str]:
        """End an inquiry. Return the sandboxes that it has frozen for long enough to matter."""
        for sandbox in [*self._frozen_since]:
            self._thaw(sandbox)
        delayed, self._delayed = self._delayed, set()
        return delayed

    async def measure(self, sandbox_id: str, enough: Sequence[float]) -> Amounts:
        """Return what a sandbox holds. The count may stop once it has reached `enough`."""
        sandbox = self._sandboxes.get(sandbox_id)
        if sandbox is None:
            return 0, 0
        # A volume counts once, for the oldest sandbox that has it.
        volumes = [x for x in sandbox.setup.volumes if sandbox.holders_of(x)[:1] == [sandbox]]
        return await run_cleanup(sandbox.disk_usage, volumes, enough)

    async def may_hide_files(self, sandbox_id: str, kind: int) -> bool:
        if sandbox := self._sandboxes.get(sandbox_id):
            return await _may_hide_files(sandbox, self._gauge, kind, sandbox in self._frozen_since)
        return False

    async def bytes_written(self, sandbox_id: str) -> int:
        sandbox = self._sandboxes.get(sandbox_id)
        processes = sandbox and sandbox.instance.host_processes
        return await run_cleanup(processes.bytes_written) if processes else 0

    async def kill_processes(self, sandbox_id: str) -> None:
        """Kill a frozen container's processes, and thaw it.

        Its aether then closes the sockets on which descriptors may have been sent to it.
        """
        sandbox = self._sandboxes.get(sandbox_id)
        if sandbox and (processes := sandbox.instance.host_processes):
            with trio.move_on_after(_LONGEST_KILLING_S):
                while processes.kill_processes():
                    await trio.sleep(0.01)
            if self._frozen_since.pop(sandbox, None) is not None:
                sandbox.instance.freeze(False)

    async def end(self, sandbox_id: str, reason: str, fault: Fault, detail: str) -> None:
        """End a sandbox, and all that share a volume with it, or that would not be freed."""
        if sandbox := self._sandboxes.get(sandbox_id):
            others = [
                each for volume in sandbox.setup.volumes for each in sandbox.holders_of(volume)
            ]
            for each in (sandbox, *others):
                each.end(reason, fault, detail)

    async def is_being_removed(self, sandbox_id: str) -> bool:
        """Return whether an ended sandbox may still have processes or files."""
        return sandbox_id in self._sandboxes or self._is_cleaning()


class AllWriters:
    """Finds the `Writers` of each of the node's shards."""

    def __init__(self, by_shard: Sequence[Writers], shard_of: Callable[[str], int]) -> None:
        self.by_shard = by_shard
        self._shard_of = shard_of

    def of(self, suspect: Suspect) -> Writers:
        return self.by_shard[self._shard_of(suspect.id)]

    async def suspects(self) -> list[Suspect]:
        return [each for writers in self.by_shard for each in await writers.suspects()]
