"""Measures what the sandboxes hold on the node's disk, to find the one that is filling it."""

import contextlib
import math
import socket

import trio

from dsec.dsecd.common.blocking import run_cleanup
from dsec.dsecd.disk import blame
from dsec.dsecd.disk.blame import Footprint
from dsec.dsecd.disk.gauge import DiskGauge
from dsec.dsecd.disk.writers import AllWriters, Suspect
from libdsec.results import Fault

_RETURN_INTERVAL_S = 0.3
_LONGEST_RETURN_S = 10


def _collect_socket_cycles() -> None:
    """Have the kernel free the sockets that are only in flight on themselves, and what they hold.

    It looks for those whenever any Unix socket is closed.
    """
    with contextlib.suppress(OSError):  # the daemon is out of descriptors
        socket.socket(socket.AF_UNIX).close()


class DiskSurvey:
    """Holds the measurements of one shortage, from when the disk has less than twice its reserve.

    Measuring goes in rounds, each of which visits the sandboxes one at a time.
    """

    def __init__(self, gauge: DiskGauge, writers: AllWriters) -> None:
        self._gauge = gauge
        self._writers = writers
        self.kind = gauge.scarcer_kind
        self.footprints: dict[Suspect, Footprint] = {}
        """What the latest measurement found."""
        self.measuring: Suspect | None = None
        """The sandbox that is being measured at this moment."""
        self._most = 0.0
        """The most that one sandbox has been found to hold in this round."""
        self._conclusive = math.inf
        """A sandbox that holds this much ends the round."""
        self._least: dict[Suspect, float] = {}
        """The least that each sandbox has been seen to hold."""

    def _most_free(self, suspect: Suspect) -> float:
        return self._gauge.most_free(suspect.created_at, suspect.free_at_start, self.kind)

    def _footprint(self, suspect: Suspect, held: float) -> Footprint:
        least = self._least.get(suspect)
        return Footprint(
            held=held,
            most_free=self._most_free(suspect),
            has_limit=suspect.has_limit,
            growth=None if least is None else held - least,
        )

    async def begin_round(self) -> list[Suspect]:
        """Forget the last measurements, and return the sandboxes to measure, the likely first."""
        reserve = self._gauge.reserve[self.kind]
        large = {
            who: each.held for who, each in self.footprints.items() if each.held >= reserve / 2
        }
        living = await self._writers.suspects()
        self.footprints = {}
        self._conclusive = max([reserve, *map(self._most_free, living)]) / 2
        self._most = 0
        await run_cleanup(self._gauge.trim_cache)
        _collect_socket_cycles()
        return sorted(living, key=lambda each: (-large.get(each, 0), each.idle_s))

    async def measure(self, suspect: Suspect) -> bool:
        """Measure one sandbox, and return whether it holds enough that it could be ended."""
        enough = [math.inf, math.inf]
        enough[self.kind] = self._conclusive
        self.measuring = suspect
        held = (await self._writers.of(suspect).measure(suspect.id, enough))[self.kind]
        self.measuring = None
        self.footprints[suspect] = self._footprint(suspect, held)
        self._least[suspect] = min(held, self._least.get(suspect, math.inf))
        self._most = max(self._most, held)
        return held >= self._gauge.reserve[self.kind] / 2

    def is_conclusive(self) -> bool:
        """Return whether this round has found a sandbox that holds more than all others can."""
        return self._most >= self._conclusive

    async def choose(self) -> tuple[Suspect, Fault] | None:
        """Return the sandbox to end by the latest measurement, and whose fault that is."""
        alive = set(await self._writers.suspects())
        living = {who: each for who, each in self.footprints.items() if who in alive}
        gauge = self._gauge
        return blame.choose(living, gauge.available(self.kind), gauge.reserve[self.kind])

    def is_unexplained(self) -> bool:
        """Return whether the sandboxes were seen to hold too little to account for the shortage."""
        most_free = max((each.most_free for each in self.footprints.values()), default=0)
        unseen = most_free - self._gauge.available(self.kind)
        unseen -= sum(each.held for each in self.footprints.values())
        return unseen >= self._gauge.reserve[self.kind] / 2

    async def wait_until_steady(self) -> None:
        """Wait while space is still coming back, since the kernel frees some in the background."""
        with trio.move_on_after(_LONGEST_RETURN_S):
            last_seen = -math.inf
            while self._gauge.free[self.kind] > last_seen:
                last_seen = self._gauge.free[self.kind]
                await trio.sleep(_RETURN_INTERVAL_S)
                self._gauge.look()

    async def weigh_by_killing(self, suspect: Suspect) -> Fault | None:
        """Kill a sandbox's processes, count the space that comes back as its own, and judge it.

        All sandboxes must be frozen. This one is thawed.
        """
        gauge = self._gauge
        kind = self.kind
        writers = self._writers.of(suspect)
        # A neighbour can be stopped meanwhile, and its space is not this one's.
        others = set(await self._writers.suspects()).intersection(self.footprints) - {suspect}
        gauge.look()
        available = gauge.available(kind)
        free_before = gauge.free[kind]
        await writers.kill_processes(suspect.id)
        await self.wait_until_steady()
        ended = others.difference(await self._writers.suspects())
        of_others = sum(self.footprints[each].held for each in ended)
        returned = max(0, gauge.free[kind] - free_before - of_others)
        in_directories = (await writers.measure(suspect.id, (math.inf, math.inf)))[kind]
        footprint = self._footprint(suspect, in_directories + returned)._replace(growth=returned)
        self.footprints[suspect] = footprint
        chosen = blame.choose({suspect: footprint}, available, gauge.reserve[kind])
        return chosen[1] if chosen else None
