"""Measures what the sandboxes hold on the node's disk, to find the one that is filling it."""

import contextlib
import math
import socket
from collections.abc import Iterable
from typing import Literal

import trio

from dsec.dsecd.disk import blame
from dsec.dsecd.disk.blame import Holder
from dsec.dsecd.disk.gauge import BYTES, ENTRIES, FULL, DiskGauge
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.backend import Instance
from libdsec.results import Fault

_LONGEST_FREEZING_S = 0.2
_RETURN_INTERVAL_S = 0.3
_LONGEST_RETURN_S = 10


def _collect_socket_cycles() -> None:
    """Have the kernel free the sockets that are only in flight on themselves, and what they hold.

    It looks for those whenever any Unix socket is closed.
    """
    with contextlib.suppress(OSError):  # the daemon is out of descriptors
        socket.socket(socket.AF_UNIX).close()


async def _freezes(instance: Instance) -> bool:
    """Wait a little for a freeze to take hold, and say whether it has."""
    with trio.move_on_after(_LONGEST_FREEZING_S) as scope, contextlib.suppress(OSError):
        while not instance.is_frozen():
            await trio.sleep(0.005)
    return not scope.cancelled_caught


class DiskSurvey:
    """The measurements of one shortage, from when the disk has less than twice its reserve."""

    def __init__(self, gauge: DiskGauge) -> None:
        self._gauge = gauge
        self.kind = gauge.scarcer_kind
        self.holders: dict[Sandbox, Holder] = {}
        """What the latest measurement found."""
        self.measuring: Sandbox | None = None
        self._most, self._conclusive = 0.0, math.inf
        """The most that one sandbox holds in this round, and how much would end the round."""
        self._least: dict[Sandbox, float] = {}
        """The least that each sandbox has been seen to hold."""

    def _holder(self, sandbox: Sandbox, held: float) -> Holder:
        least = self._least.get(sandbox)
        return Holder(
            held=held,
            most_free=self._gauge.most_free(sandbox, self.kind),
            has_limit=sandbox.info.disk_limit_mb is not None,
            growth=None if least is None else held - least,
        )

    async def begin_round(self, sandboxes: Iterable[Sandbox]) -> list[Sandbox]:
        """Forget the last measurements, and return the sandboxes to measure, the likely first."""
        gauge, reserve = self._gauge, self._gauge.reserve[self.kind]
        large = {key: each.held for key, each in self.holders.items() if each.held >= reserve / 2}
        living = [each for each in sandboxes if each.info.state != "ended"]
        most_free = max((gauge.most_free(each, self.kind) for each in living), default=0)
        self.holders, self._conclusive, self._most = {}, max(reserve, most_free) / 2, 0
        await trio.to_thread.run_sync(gauge.trim_cache)
        _collect_socket_cycles()
        return sorted(living, key=lambda each: (large.get(each, 0), each.last_used()), reverse=True)

    async def measure(self, sandbox: Sandbox) -> bool:
        """Measure one sandbox, and say whether it holds enough that it could be ended."""
        enough = [math.inf, math.inf]
        enough[self.kind] = self._conclusive
        self.measuring = sandbox
        held = (await trio.to_thread.run_sync(sandbox.instance.disk_usage, enough))[self.kind]
        self.measuring = None
        self.holders[sandbox] = self._holder(sandbox, held)
        self._least[sandbox] = min(held, self._least.get(sandbox, math.inf))
        self._most = max(self._most, held)
        return held >= self._gauge.reserve[self.kind] / 2

    def is_conclusive(self) -> bool:
        """Say whether this round has found one that holds more than all the others can."""
        return self._most >= self._conclusive

    def choose(self) -> tuple[Sandbox, Fault] | None:
        """The sandbox to end by the latest measurement, and whose fault that is."""
        living = {key: each for key, each in self.holders.items() if key.info.state != "ended"}
        gauge = self._gauge
        return blame.choose(living, gauge.available(self.kind), gauge.reserve[self.kind])

    async def cause_of_shortage(self, sandbox: Sandbox) -> Literal["itself", "others"] | None:
        """Say who keeps the disk under twice its reserve, as one container sees it, if anyone does.

        It is frozen meanwhile, so that it cannot give its space back only for the measurement.
        """
        gauge, kind, instance = self._gauge, self.kind, sandbox.instance
        instance.freeze(True)
        try:
            await _freezes(instance)
            held = (await trio.to_thread.run_sync(instance.disk_usage))[kind]
            may_hide_files = await self.may_hide_files(sandbox, is_frozen=True)
            if gauge.look() >= 2:
                return None
        finally:
            instance.freeze(False)
        holder = self._holder(sandbox, held)
        has_used_it_up = blame.has_used_it_up(holder, gauge.available(kind), gauge.reserve[kind])
        return "itself" if has_used_it_up or may_hide_files else "others"

    def is_unexplained(self) -> bool:
        """Say whether the sandboxes were seen to hold too little to account for the shortage."""
        most_free = max((each.most_free for each in self.holders.values()), default=0)
        unseen = most_free - self._gauge.available(self.kind)
        unseen -= sum(each.held for each in self.holders.values())
        return unseen >= self._gauge.reserve[self.kind] / 2

    async def may_hide_files(self, sandbox: Sandbox, *, is_frozen: bool) -> bool:
        """Say whether it may hold space that no measurement can see."""
        instance = sandbox.instance
        processes = instance.host_processes
        if processes is None or sandbox.info.disk_limit_mb is not None:
            return False
        with contextlib.suppress(OSError):  # it has gone
            # Too many things can hold an empty file or folder for there to be signs of them all.
            if self.kind == ENTRIES and self._gauge.level < FULL:
                return bool(instance.processes())
            if (await trio.to_thread.run_sync(processes.find_deleted_files)).may_be_more:
                return True
            # A write that is under way holds its file, even a closed one, and no freeze stops it.
            if is_frozen and not instance.is_frozen():
                written = await trio.to_thread.run_sync(processes.bytes_written)
                return written >= self._gauge.reserve[BYTES] and not await _freezes(instance)
        return False

    async def wait_until_steady(self) -> None:
        """Wait while space is still coming back, since the kernel frees some in the background."""
        with trio.move_on_after(_LONGEST_RETURN_S):
            last_seen = -math.inf
            while self._gauge.free[self.kind] > last_seen:
                last_seen = self._gauge.free[self.kind]
                await trio.sleep(_RETURN_INTERVAL_S)
                self._gauge.look()

    async def weigh_by_killing(self, sandbox: Sandbox) -> Fault | None:
        """Kill a sandbox's processes, count the space that comes back as its own, and judge it.

        All sandboxes must be frozen. This one is thawed, so that its aether closes the sockets on
        which descriptors may have been sent to it.
        """
        gauge, kind, instance = self._gauge, self.kind, sandbox.instance
        processes = instance.host_processes
        assert processes
        gauge.look()
        available, free_before = gauge.available(kind), gauge.free[kind]
        # A neighbour can be stopped meanwhile, and its space is not this one's.
        others = [each for each in self.holders if each is not sandbox and not each.gone.is_set()]
        with trio.move_on_after(_LONGEST_RETURN_S):
            while processes.kill_processes():
                await trio.sleep(0.01)
        instance.freeze(False)
        await self.wait_until_steady()
        of_others = sum(self.holders[each].held for each in others if each.info.state == "ended")
        returned = max(0, gauge.free[kind] - free_before - of_others)
        in_folders = (await trio.to_thread.run_sync(instance.disk_usage))[kind]
        holder = self._holder(sandbox, in_folders + returned)._replace(growth=returned)
        self.holders[sandbox] = holder
        chosen = blame.choose({sandbox: holder}, available, gauge.reserve[kind])
        return chosen[1] if chosen else None
