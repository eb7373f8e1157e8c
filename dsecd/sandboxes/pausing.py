"""Pausing sandboxes, which pushes their memory out, resuming them, and holding them still."""

import contextlib
import math
import os
import time
from collections import Counter
from collections.abc import AsyncIterator

import trio

from dsec.dsecd.common.tasks import for_each
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.backend import Overlay
from dsec.isolation.vm.machine import Machine
from dsec.memory.node_memory import NodeMemory
from dsec.memory.prefetch import prefetch
from libdsec.errors import DSecError, Unavailable
from libdsec.results import Paused

_PUSHES_AT_ONCE = 4
_FREEZE_TIMEOUT_S = 5  # a process that waits for a disk freezes only when it has its answer
_HOLD_TIMEOUT_S = 120
_NO_SWAP = "the node has no free swap, so only cached files were freed; see swap_mb"


def _with_groups(sandboxes: list[Sandbox]) -> list[Sandbox]:
    return [*{member: None for each in sandboxes for member in each.members}]


class Pauser:
    def __init__(self, memory: NodeMemory, nursery: trio.Nursery, *, prefetches: bool) -> None:
        self._memory = memory
        self._nursery = nursery
        self._prefetches = prefetches
        self._pushers, self._fetchers = (
            trio.CapacityLimiter(_PUSHES_AT_ONCE),
            trio.CapacityLimiter(8),
        )
        self._waking: dict[Sandbox, trio.Event] = {}
        self._held: dict[Sandbox, trio.Event] = {}
        self._holds = Counter[Sandbox]()

    def set_held(self, sandbox: Sandbox, held: bool) -> None:
        """Freeze its commands and stop their clocks, until each such hold has been undone."""
        self._holds[sandbox] += 1 if held else -1
        sandbox.aether.set_held(self._holds[sandbox] > 0)
        if not self._holds[sandbox]:
            del self._holds[sandbox]

    def _is_asleep(self, sandbox: Sandbox) -> bool:
        return sandbox.info.state == "paused" and sandbox not in self._waking

    def _push_out(self, sandbox: Sandbox) -> tuple[int, int, int]:
        """It blocks. Gives what was freed, what is left, and what is in swap."""
        give_up = time.monotonic() + _FREEZE_TIMEOUT_S
        with contextlib.suppress(OSError):  # it may be gone by now
            while self._is_asleep(sandbox) and time.monotonic() < give_up:
                if sandbox.instance.is_still():
                    break
                time.sleep(0.001)
            cgroup = self._memory.of(sandbox.instance)
            freed = cgroup.push_out(math.inf, lambda: self._is_asleep(sandbox))
            return freed, cgroup.used(), cgroup.swapped()
        return 0, 0, 0

    async def _end_qemu(self, sandbox: Sandbox, machine: Machine) -> int:
        """Gives what that has freed."""
        with contextlib.suppress(OSError):  # it may be gone by now
            cgroup = self._memory.of(machine)
            async with self._pushers:
                before = cgroup.used()
                await machine.sleep(lambda: self._is_asleep(sandbox))
                return max(0, before - cgroup.used())
        return 0

    async def _push_out_in_turn(self, sandbox: Sandbox) -> tuple[int, int, int]:
        with contextlib.suppress(RuntimeError):  # there is no thread to be had
            ended = await self._end_qemu(sandbox, sandbox.machine) if sandbox.machine else 0
            amounts = await trio.to_thread.run_sync(self._push_out, sandbox, limiter=self._pushers)
            amounts = (amounts[0] + ended, *amounts[1:])
            self._memory.reclaimed += amounts[0]
            return amounts
        return 0, 0, 0

    async def pause(self, sandboxes: list[Sandbox]) -> Paused:
        """All are frozen first. If it is cancelled, some stay in memory."""
        left = []
        for each in sorted(_with_groups(sandboxes), key=self._waking.__contains__):
            while each in self._waking:
                await self._waking[each].wait()
            if each.info.state != "ended" and not each.is_starting:
                each.set_paused(True)
                left.append(each)
        amounts = await for_each(left, self._push_out_in_turn, _PUSHES_AT_ONCE)
        freed, resident, swapped = map(sum, zip((0, 0, 0), *amounts, strict=True))
        has_swap = self._memory.read(fresh=True).swap_free > 1 << 20
        needs_swap = any(not (each.machine and each.machine.is_still()) for each in left)
        note = _NO_SWAP if not has_swap and (needs_swap or not left) else None
        return Paused(len(left), freed, resident, swapped, note)

    def pause_soon(self, sandbox: Sandbox) -> None:
        for each in sandbox.members:
            each.set_paused(True)
            self._nursery.start_soon(self._push_out_in_turn, each)

    async def resume(self, sandboxes: list[Sandbox]) -> int:
        """It goes on if it is cancelled. Gives how many were paused."""
        paused = [each for each in _with_groups(sandboxes) if each.info.state == "paused"]
        for each in paused:
            if each not in self._waking:
                self._waking[each] = trio.Event()
                self._nursery.start_soon(self._wake, each)
        for done in [self._waking[each] for each in paused]:
            await done.wait()
        return len(paused)

    async def _wake(self, sandbox: Sandbox) -> None:
        def fetch() -> None:
            if self._memory.of(sandbox.instance).swapped() < self._memory.room():
                prefetch(sandbox.instance.processes())

        with sandbox, contextlib.suppress(OSError, RuntimeError):
            if self._prefetches and self._memory.of(sandbox.instance).swapped():
                await trio.to_thread.run_sync(fetch, limiter=self._fetchers)
        if sandbox.machine:
            with sandbox, contextlib.suppress(DSecError):  # it has ended, and its calls will say so
                await sandbox.machine.wake()
        sandbox.set_paused(False)
        self._waking.pop(sandbox).set()

    @contextlib.asynccontextmanager
    async def held_still(self, sandbox: Sandbox) -> AsyncIterator[Overlay]:
        """Nothing in it runs, aether's file calls included, and no timeout's clock does."""
        while sandbox in self._held:
            await self._held[sandbox].wait()
        aether, instance = sandbox.aether, sandbox.instance
        with contextlib.ExitStack() as stack:
            self._held[sandbox] = trio.Event()
            stack.callback(lambda: self._held.pop(sandbox).set())
            try:
                aether.check()
                stack.callback(self.set_held, sandbox, False)
                self.set_held(sandbox, True)
                await aether.listing(os.urandom(16))  # its answer shows that it has heard
                stack.callback(instance.freeze, False)
                instance.freeze(True)
                began = trio.current_time()
                while not instance.is_frozen():
                    aether.check()
                    if (waited := trio.current_time() - began) > _HOLD_TIMEOUT_S:
                        raise Unavailable("one of its processes is stuck, and cannot be frozen")
                    await trio.sleep(min(waited / 2, 0.05))
                yield await trio.to_thread.run_sync(instance.open_overlay, stack)
            except (OSError, RuntimeError) as error:
                aether.check()
                raise Unavailable(f"cannot open the sandbox's changes: {error}") from None
            except DSecError:
                aether.check()
                raise
            aether.check()  # the files of one that has ended are being removed
