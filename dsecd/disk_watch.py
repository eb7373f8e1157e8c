"""Keeps the disk from filling, and says whose doing it was. `docs/operations.md` has the rules."""

import logging
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import trio
from trio.lowlevel import ParkingLot

from dsec.dsecd.sandbox import Sandbox
from dsec.lazyfs.cache import CacheFolder
from libdsec.errors import NoCapacity

log = logging.getLogger("dsec.disk")

Amounts = tuple[float, float]
"""Bytes and entries. An index into it is a kind."""

_INTERVAL_S = 0.1
_RETURN_PATIENCE_S = 3
_MOST_RESERVED = 2 << 30
_FULL = 1 / 16


def reserve_of(disk_bytes: int, reserve_mb: int | None) -> float:
    return reserve_mb << 20 if reserve_mb else min(disk_bytes / 20, _MOST_RESERVED)


class Suspect(NamedTuple):
    sandbox: Sandbox
    kind: int
    held: float
    held_by_all: float


class DiskWatch:
    """Measuring is slow, so it starts early, and a suspect is at hand when the reserve is hit."""

    def __init__(self, folder: Path, reserve_mb: int | None, cache: CacheFolder) -> None:
        self._cache = cache if cache.path.stat().st_dev == folder.stat().st_dev else None
        self._folder = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        disk = os.statvfs(folder)
        size = max(1, disk.f_blocks * disk.f_frsize)
        reserve = reserve_of(size, reserve_mb)
        self._reserve: Amounts = (reserve, min(disk.f_files * reserve / size, reserve / 4096))
        self._suspect: Suspect | None = None
        self._measuring: Sandbox | None = None
        self._frozen: set[Sandbox] = set()
        self._ended: Sandbox | None = None
        self._rounds_begun = self._rounds_ended = 0
        self._round_ended = ParkingLot()
        self._harmed_at = self._removed_at = -math.inf
        self.free = self._look()

    def _look(self) -> Amounts:
        disk = os.statvfs(self._folder)
        self.free = (disk.f_bavail * disk.f_frsize, disk.f_favail if disk.f_files else math.inf)
        return self.free

    def _is_below(self, reserves: float) -> bool:
        return any(self.free[kind] < self._reserve[kind] * reserves for kind in (0, 1))

    async def _verdict(self) -> None:
        wanted = self._rounds_begun + 1
        while self._rounds_ended < wanted:
            await self._round_ended.park()

    async def admit(self, limit: int) -> list[float]:
        """Then no sandbox can fill the disk alone without holding enough to be found.

        Gives what is free now or in the cache, which belongs in the sandbox's `Setup`.
        """
        while self._is_below(2):
            await self._verdict()
            if self._ended is None:
                break
        needed = self.kept_free + limit
        if self.free[0] < needed or self._is_below(2):
            raise NoCapacity(
                f"the node's disk has {self.free[0] / 2**20:.0f} MiB and {self.free[1]} entries "
                f"free, and a new sandbox needs {needed / 2**20:.0f} MiB and "
                f"{2 * self._reserve[1]:.0f} (twice disk_reserve_mb, and its disk_limit_mb)"
            )
        return [self._free_or_cached(kind) for kind in (0, 1)]

    @property
    def kept_free(self) -> float:
        return 2 * self._reserve[0]

    def room(self) -> float:
        """The bytes that the node may still write for its own ends, by the last look."""
        return self.free[0] - self.kept_free

    def _free_or_cached(self, kind: int) -> float:
        """So that the cache's growth does not hide a sandbox's share."""
        return self.free[kind] + (self._cache.last_used_bytes if self._cache and not kind else 0)

    async def was_full(self, sandbox: Sandbox, seconds: float) -> bool:
        """Whether others kept the disk full in the last seconds. Raises if this sandbox did."""
        since = trio.current_time() - seconds
        self._look()
        if self._is_below(1):
            await self._verdict()
            sandbox.aether.check()
        return self._harmed_at >= since

    def _used_since_start(self, sandbox: Sandbox, kind: int) -> float:
        return sandbox.setup.free_at_start[kind] - self._free_or_cached(kind)

    def _find_suspect(self, sandboxes: list[Sandbox], kind: int) -> Suspect | None:
        """It blocks."""
        if self._cache:
            self._cache.trim()
        largest, most, total = None, self._reserve[kind] / 2, 0.0
        for sandbox in sandboxes:
            enough = [math.inf, math.inf]
            # Of what will have been used when the reserve is hit, if that is still to come.
            to_come = max(0, self.free[kind] - self._reserve[kind])
            enough[kind] = max(most, 0.75 * (self._used_since_start(sandbox, kind) + to_come))
            self._measuring = sandbox
            held = sandbox.instance.disk_usage(enough)[kind]
            total += held
            if held >= most:
                largest, most = sandbox, held
            if held >= enough[kind]:
                return Suspect(sandbox, kind, held, total)
        return Suspect(largest, kind, most, total) if largest else None

    def _end_suspect_if_due(self) -> None:
        self._look()
        if self._suspect is None:
            return
        sandbox, kind, held, held_by_all = self._suspect
        if self.free[kind] >= self._reserve[kind] or sandbox.info.state == "ended":
            return
        if held_by_all < self._used_since_start(sandbox, kind) / 2:
            return  # something else is filling it
        if self._is_below(_FULL):
            self._harmed_at = trio.current_time()
        self._ended = sandbox
        self._removed_at = trio.current_time()
        detail = "it held at least " + (
            f"{held:.0f} entries" if kind else f"{held / 2**20:.0f} MiB"
        )
        log.warning("disk filled", extra={"sandbox": sandbox.info.id, "cause": detail})
        if sandbox.info.disk_limit_mb is None:
            sandbox.end("disk_full", "agent", detail)
        else:
            sandbox.end("node_disk_full", "platform", f"{detail}, within its limit")

    async def _keep_looking(self, on_tick: Callable[[], None]) -> None:
        measuring = None
        while True:
            self._end_suspect_if_due()
            # A tree can grow faster than it is measured, so in the end a large one is held still.
            is_slow = measuring is self._measuring and measuring not in self._frozen
            if measuring and is_slow and self._is_below(1):
                measuring.instance.freeze(True)
                self._frozen.add(measuring)
            measuring = self._measuring
            on_tick()
            await trio.sleep(_INTERVAL_S)

    async def _keep_measuring(
        self, sandboxes: Mapping[str, Sandbox], tidy: Callable[[], bool]
    ) -> None:
        measured_at = math.inf  # what was free then, in reserves
        while True:
            self._rounds_begun += 1
            free = self._look()
            if self._ended and not (self._ended.gone.is_set() and tidy()):
                self._removed_at = trio.current_time()
            elif (
                not self._is_below(2) or trio.current_time() > self._removed_at + _RETURN_PATIENCE_S
            ):
                self._ended = None  # until now, its space was on its way back
            level, kind = min((free[k] / self._reserve[k], k) for k in (0, 1) if self._reserve[k])
            if level >= 2 or self._ended:
                self._suspect, measured_at = None, math.inf
            elif abs(level - measured_at) > 1 / 8 or (level < 1 and self._round_ended):
                busiest_first = sorted(sandboxes.values(), key=Sandbox.last_used, reverse=True)
                suspect = await trio.to_thread.run_sync(self._find_suspect, busiest_first, kind)
                self._suspect, measured_at = None if self._ended else suspect, level
                self._measuring = None
            self._end_suspect_if_due()
            while self._frozen:
                self._frozen.pop().instance.freeze(False)
            if level < _FULL and self._is_below(_FULL):
                self._harmed_at = trio.current_time()
            self._rounds_ended += 1
            self._round_ended.unpark_all()
            await trio.sleep(_INTERVAL_S)

    async def run(
        self,
        sandboxes: Mapping[str, Sandbox],
        tidy: Callable[[], bool],
        on_tick: Callable[[], None],
    ) -> None:
        """`tidy` says that no ended sandbox's files are still being removed."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_looking, on_tick)
            await self._keep_measuring(sandboxes, tidy)
