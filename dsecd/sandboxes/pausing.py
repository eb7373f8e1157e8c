"""Pausing sandboxes, which pushes their memory out, and resuming them."""

import contextlib
import math
import time
from typing import NamedTuple

import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.common.tasks import for_each
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.memory.node_memory import NodeMemory
from dsec.memory.prefetch import prefetch
from libdsec.errors import DSecError, Unavailable
from libdsec.results import Paused

_LEAST_PUSHES_AT_ONCE = 4
_FREEZE_TIMEOUT_S = 5  # A process that waits for a disk freezes only when it has its answer.
_NO_SWAP = "the node has no free swap, so only cached files were freed; see swap_mb"


class _Amounts(NamedTuple):
    """The bytes that a pause has freed, and those that are left in memory and in swap."""

    freed: int = 0
    resident: int = 0
    swapped: int = 0


def _with_groups(sandboxes: list[Sandbox]) -> list[Sandbox]:
    return [*dict.fromkeys(member for each in sandboxes for member in each.members)]


class Pauser:
    """Pauses and resumes sandboxes. The members of a group always do so together."""

    def __init__(self, memory: NodeMemory, nursery: trio.Nursery, *, prefetches: bool) -> None:
        self._memory = memory
        self._nursery = nursery
        self._prefetches = prefetches
        self._pushes_at_once = max(_LEAST_PUSHES_AT_ONCE, memory.board.role.cores // 2)
        self._pushers = trio.CapacityLimiter(self._pushes_at_once)
        self._fetchers = trio.CapacityLimiter(2 * self._pushes_at_once)
        self._waking: dict[Sandbox, trio.Event] = {}

    async def pause(self, sandboxes: list[Sandbox]) -> Paused:
        """Freeze them all, and then free their memory. If this is cancelled, some keep it."""
        paused = []
        for each in sorted(_with_groups(sandboxes), key=self._waking.__contains__):
            while each in self._waking:
                await self._waking[each].wait()
            if each.info.state != "ended" and not each.is_starting:
                each.set_paused(True)
                paused.append(each)
        amounts = await for_each(paused, self._free_memory, self._pushes_at_once)
        has_swap = self._memory.read(fresh=True).swap_free > 1 << 20
        all_are_suspended = paused and all(each.instance.is_suspended() for each in paused)
        return Paused(
            len(paused),
            sum(each.freed for each in amounts),
            sum(each.resident for each in amounts),
            sum(each.swapped for each in amounts),
            None if has_swap or all_are_suspended else _NO_SWAP,
        )

    def pause_soon(self, sandbox: Sandbox) -> None:
        """Freeze a sandbox now, and free its memory in the background."""
        for each in sandbox.members:
            each.set_paused(True)
            self._nursery.start_soon(self._free_memory, each)

    async def resume(self, sandboxes: list[Sandbox]) -> int:
        """Resume them, and return how many were paused. The work goes on if this is cancelled."""
        paused = [each for each in _with_groups(sandboxes) if each.info.state == "paused"]
        for each in paused:
            if each not in self._waking:
                self._waking[each] = trio.Event()
                self._nursery.start_soon(self._wake, each)
        for done in [self._waking[each] for each in paused]:
            await done.wait()
        return len(paused)

    def _stays_paused(self, sandbox: Sandbox) -> bool:
        return sandbox.info.state == "paused" and sandbox not in self._waking

    async def _free_memory(self, sandbox: Sandbox) -> _Amounts:
        freed = await self._suspend(sandbox)
        amounts = _Amounts()
        with contextlib.suppress(Unavailable):  # No thread could be started.
            amounts = await run_blocking(self._push_out, sandbox, limiter=self._pushers)
        self._memory.reclaimed += freed + amounts.freed
        return amounts._replace(freed=freed + amounts.freed)

    async def _suspend(self, sandbox: Sandbox) -> int:
        """Let the sandbox save its own memory, if it can. Returns the bytes that this has freed."""
        with contextlib.suppress(OSError):  # It may be gone by now.
            cgroup = self._memory.of(sandbox.instance)
            async with self._pushers:
                before = cgroup.used()
                await sandbox.instance.suspend(lambda: self._stays_paused(sandbox))
                return max(0, before - cgroup.used())
        return 0

    def _push_out(self, sandbox: Sandbox) -> _Amounts:
        """Drop the sandbox's cached files, and move the rest to swap. This blocks."""
        deadline = time.monotonic() + _FREEZE_TIMEOUT_S
        with contextlib.suppress(OSError):  # It may be gone by now.
            while self._stays_paused(sandbox) and time.monotonic() < deadline:
                if sandbox.instance.is_quiescent():
                    break
                time.sleep(0.001)
            cgroup = self._memory.of(sandbox.instance)
            freed = cgroup.push_out(math.inf, lambda: self._stays_paused(sandbox))
            return _Amounts(freed, cgroup.used(), cgroup.swapped())
        return _Amounts()

    async def _wake(self, sandbox: Sandbox) -> None:
        def fetch() -> None:
            if self._memory.of(sandbox.instance).swapped() < self._memory.free_for_creates():
                prefetch(sandbox.instance.processes())

        with sandbox:
            with contextlib.suppress(OSError, Unavailable):  # Its pages then come back one by one.
                if self._prefetches and self._memory.of(sandbox.instance).swapped():
                    await run_blocking(fetch, limiter=self._fetchers)
            with contextlib.suppress(DSecError):  # It has ended, and its calls will say so.
                await sandbox.instance.wake()
        sandbox.set_paused(False)
        self._waking.pop(sandbox).set()
