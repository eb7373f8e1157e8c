"""Measures what the sandboxes hold on the node's disk, to find the one that is filling it."""

import contextlib
import math
import socket
from collections.abc import Iterable
from typing import Literal

import trio

from dsec.dsecd.common.blocking import run_blocking, run_cleanup
from dsec.dsecd.disk import blame
from dsec.dsecd.disk.blame import Footprint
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


async def _wait_until_frozen(instance: Instance) -> bool:
    """Wait a little for a freeze to take hold, and return whether it has."""
    with trio.move_on_after(_LONGEST_FREEZING_S) as scope, contextlib.suppress(OSError):
        while not instance.is_frozen():
            await trio.sleep(0.005)
    return not scope.cancelled_caught


class DiskSurvey:
    """Holds the measurements of one shortage, from when the disk has less than twice its reserve.

    Measuring goes in rounds, each of which visits the sandboxes one at a time.
    """

    def __init__(self, gauge: DiskGauge) -> None:
        self._gauge = gauge
        self.kind = gauge.scarcer_kind
        self.footprints: dict[Sandbox, Footprint] = {}
        """What the latest measurement found."""
        self.measuring: Sandbox | None = None
        """The sandbox that is being measured at this moment."""
        self._most = 0.0
        """The most that one sandbox has been found to hold in this round."""
        self._conclusive = math.inf
        """A sandbox that holds this much ends the round."""
        self._least: dict[Sandbox, float] = {}
        """The least that each sandbox has been seen to hold."""

    def _footprint(self, sandbox: Sandbox, held: float) -> Footprint:
        least = self._least.get(sandbox)
        return Footprint(
            held=held,
            most_free=self._gauge.most_free(sandbox, self.kind),
            has_limit=sandbox.info.disk_limit_mb is not None,
            growth=None if least is None else held - least,
        )

    async def begin_round(self, sandboxes: Iterable[Sandbox]) -> list[Sandbox]:
        """Forget the last measurements, and return the sandboxes to measure, the likely first."""
        gauge = self._gauge
        reserve = gauge.reserve[self.kind]
        large = {
            who: each.held for who, each in self.footprints.items() if each.held >= reserve / 2
        }
        living = [each for each in sandboxes if each.info.state != "ended"]
        most_free = max((gauge.most_free(each, self.kind) for each in living), default=0)
        self.footprints = {}
        self._conclusive = max(reserve, most_free) / 2
        self._most = 0
        await run_cleanup(gauge.trim_cache)
        _collect_socket_cycles()
        return sorted(living, key=lambda each: (large.get(each, 0), each.last_used()), reverse=True)

    async def measure(self, sandbox: Sandbox) -> bool:
        """Measure one sandbox, and return whether it holds enough that it could be ended."""
        enough = [math.inf, math.inf]
        enough[self.kind] = self._conclusive
        self.measuring = sandbox
        held = (await run_cleanup(sandbox.instance.disk_usage, enough))[self.kind]
        self.measuring = None
        self.footprints[sandbox] = self._footprint(sandbox, held)
        self._least[sandbox] = min(held, self._least.get(sandbox, math.inf))
        self._most = max(self._most, held)
        return held >= self._gauge.reserve[self.kind] / 2

    def is_conclusive(self) -> bool:
        """Return whether this round has found a sandbox that holds more than all others can."""
        return self._most >= self._conclusive

    def choose(self) -> tuple[Sandbox, Fault] | None:
        """Return the sandbox to end by the latest measurement, and whose fault that is."""
        living = {who: each for who, each in self.footprints.items() if who.info.state != "ended"}
        gauge = self._gauge
        return blame.choose(living, gauge.available(self.kind), gauge.reserve[self.kind])

    async def cause_of_shortage(self, sandbox: Sandbox) -> Literal["itself", "others"] | None:
        """Return who keeps the disk under twice its reserve, from one container's point of view.

        Return None if the disk has recovered. The container is frozen meanwhile, so that it cannot
        give its space back only for the measurement.
        """
        gauge = self._gauge
        kind = self.kind
        instance = sandbox.instance
        instance.freeze(True)
        try:
            await _wait_until_frozen(instance)
            held = (await run_blocking(instance.disk_usage))[kind]
            may_hide_files = await self.may_hide_files(sandbox, is_frozen=True)
            if gauge.look() >= 2:
                return None
        finally:
            instance.freeze(False)
        footprint = self._footprint(sandbox, held)
        has_used_it_up = blame.has_used_it_up(footprint, gauge.available(kind), gauge.reserve[kind])
        return "itself" if has_used_it_up or may_hide_files else "others"

    def is_unexplained(self) -> bool:
        """Return whether the sandboxes were seen to hold too little to account for the shortage."""
        most_free = max((each.most_free for each in self.footprints.values()), default=0)
        unseen = most_free - self._gauge.available(self.kind)
        unseen -= sum(each.held for each in self.footprints.values())
        return unseen >= self._gauge.reserve[self.kind] / 2

    async def may_hide_files(self, sandbox: Sandbox, *, is_frozen: bool) -> bool:
        """Return whether a sandbox may hold space that no measurement can see."""
        instance = sandbox.instance
        processes = instance.host_processes
        if processes is None or sandbox.info.disk_limit_mb is not None:
            return False
        with contextlib.suppress(OSError):  # it has gone
            # Too many things can hold an empty file or directory for there to be signs of them all.
            if self.kind == ENTRIES and self._gauge.level < FULL:
                return bool(instance.processes())
            if (await run_cleanup(processes.find_deleted_files)).may_be_more:
                return True
            # A write that is under way holds its file, even a closed one, and no freeze stops it.
            if is_frozen and not instance.is_frozen():
                written = await run_cleanup(processes.bytes_written)
                return written >= self._gauge.reserve[BYTES] and not await _wait_until_frozen(
                    instance
                )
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
        gauge = self._gauge
        kind = self.kind
        instance = sandbox.instance
        processes = instance.host_processes
        assert processes
        gauge.look()
        available = gauge.available(kind)
        free_before = gauge.free[kind]
        # A neighbour can be stopped meanwhile, and its space is not this one's.
        others = [
            each for each in self.footprints if each is not sandbox and not each.gone.is_set()
        ]
        with trio.move_on_after(_LONGEST_RETURN_S):
            while processes.kill_processes():
                await trio.sleep(0.01)
        instance.freeze(False)
        await self.wait_until_steady()
        of_others = sum(self.footprints[each].held for each in others if each.info.state == "ended")
        returned = max(0, gauge.free[kind] - free_before - of_others)
        in_directories = (await run_cleanup(instance.disk_usage))[kind]
        footprint = self._footprint(sandbox, in_directories + returned)._replace(growth=returned)
        self.footprints[sandbox] = footprint
        chosen = blame.choose({sandbox: footprint}, available, gauge.reserve[kind])
        return chosen[1] if chosen else None
