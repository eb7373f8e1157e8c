"""Keeps sandboxes from filling the node's disk. `docs/operations.md` has the rules."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import trio
from trio.lowlevel import ParkingLot

from dsec.dsecd.disk.gauge import BYTES, ENTRIES, FULL, KINDS, STEP, DiskGauge
from dsec.dsecd.disk.history import DiskHistory
from dsec.dsecd.disk.inquiry import URGENT, Inquiry
from dsec.dsecd.disk.survey import DiskSurvey
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation import disk_settings
from dsec.lazyfs.cache import CacheDirectory
from libdsec.errors import NoCapacity
from libdsec.results import Fault

log = logging.getLogger("dsec.disk")

_SHORTEST_INTERVAL_S = 0.01
_LONGEST_INTERVAL_S = 0.1
_FASTEST_BYTES_PER_S = 20e9
"""Within those bounds, the next look comes before the disk could fill at this speed."""
_SURVEY_INTERVAL_S = 5
_LONGEST_WAIT_FOR_SPACE_S = 0.5
_FREEING_DELAY_S = 3
_LONGEST_REMOVAL_S = 30


@dataclass
class _Removal:
    """A sandbox that has been ended for its files, whose space may still be on its way back."""

    sandbox: Sandbox
    ended_at: float
    last_busy_at: float


class DiskWatch:
    """Looks at the disk's free space, admits creates, and ends a sandbox that fills the disk.

    An `Inquiry` finds that sandbox when less than the reserve is free. Measuring is slow, so it
    starts at twice the reserve, and the inquiry can begin with the likely one.
    """

    def __init__(self, directory: Path, reserve_mb: int | None, cache: CacheDirectory) -> None:
        """Watch the disk that holds `directory`, which is where containers keep their files."""
        self.gauge = DiskGauge(directory, reserve_mb, cache)
        self.history = DiskHistory(directory)
        self._directory = directory
        self._has_published_reserve = False
        self._publish_reserve()
        self._sandboxes: Mapping[str, Sandbox] | None = None
        self._is_cleaning: Callable[[], bool] = lambda: False
        self._survey: DiskSurvey | None = None
        self._inquiry: Inquiry | None = None
        self._inquiry_began = trio.Event()
        self._judged_level = math.inf
        """The level at the start of the last inquiry, or the highest since."""
        self._looked_at = time.monotonic()
        self._removal: _Removal | None = None
        self._rounds_begun = self._rounds_ended = 0
        self._round_ended = ParkingLot()

    def _publish_reserve(self) -> None:
        """Write the reserve where each aether reads it, unless that has been done."""
        if not self._has_published_reserve:
            with contextlib.suppress(OSError):  # the disk is full
                reserve = self.gauge.reserve
                disk_settings.write(self._directory, int(reserve[BYTES]), int(reserve[ENTRIES]))
                self._has_published_reserve = True

    @property
    def free(self) -> tuple[float, float]:
        """The bytes and the entries that were free at the last look."""
        return self.gauge.free

    @property
    def kept_free(self) -> float:
        """The bytes that the node leaves free when it writes files of its own, such as logs."""
        return 2 * self.gauge.reserve[BYTES]

    def spare_bytes(self) -> float:
        """Return the bytes that the node's own files may still take, by the last look."""
        return self.free[BYTES] - self.kept_free

    async def admit(self, limit: int) -> list[float]:
        """Raise NoCapacity unless a sandbox with that disk limit, in bytes, may be created.

        With twice the reserve free, no sandbox can fill the disk alone without holding enough to
        be found. Return what is available, which belongs in the sandbox's `Setup`.
        """
        while self.gauge.level < 2:
            await self._next_round()
            if not (self._removal or self._inquiry):
                break
        needed = self.kept_free + limit
        if self.free[BYTES] < needed or self.gauge.level < 2:
            raise NoCapacity(
                f"the node's disk has {self.free[BYTES] / 2**20:.0f} MiB and {self.free[ENTRIES]} "
                f"entries free, and a new sandbox needs {needed / 2**20:.0f} MiB and "
                f"{2 * self.gauge.reserve[ENTRIES]:.0f} (twice disk_reserve_mb, and its "
                "disk_limit_mb)"
            )
        return [self.gauge.available(kind) for kind in KINDS]

    async def _next_round(self) -> None:
        """Wait for a whole round of `_keep_measuring` that begins after this call."""
        wanted = self._rounds_begun + 1
        while self._rounds_ended < wanted:
            await self._round_ended.park()

    async def catch_up(self) -> None:
        """Look at the disk now. If it is short, return only once the cause has been sought."""
        self._look()
        while self._inquiry:
            await self._inquiry.finished.wait()
            self._look()

    def _look(self) -> None:
        """Read the disk, record it if it is full, and begin an inquiry if it has fallen too low."""
        level = self.gauge.look()
        before, self._looked_at = self._looked_at, time.monotonic()
        if level < FULL:
            self.history.note_full(before, self._looked_at)
        has_fallen = level < self._judged_level - STEP or level < FULL <= self._judged_level
        self._judged_level = max(self._judged_level, level)
        if level < 1 and has_fallen:
            self._begin_inquiry()
        if self._inquiry:
            self._inquiry.follow_disk()

    def _begin_inquiry(self) -> None:
        if self._inquiry or self._sandboxes is None:
            return
        self._judged_level = self.gauge.level
        self._inquiry = Inquiry(self._sandboxes.values(), self.gauge, self.history)
        if self._survey and self._survey.measuring:  # a tree can grow faster than it is measured
            self._inquiry.freeze(self._survey.measuring)
        self._inquiry_began.set()

    def _current_survey(self) -> DiskSurvey:
        if self._survey is None or self._survey.kind != self.gauge.scarcer_kind:
            self._survey = DiskSurvey(self.gauge)
        return self._survey

    async def _inquire(self, inquiry: Inquiry) -> None:
        """End the sandbox that the shortage is due to, if there is one."""
        while self._is_space_returning() and self.gauge.level < 1:
            await trio.sleep(_SHORTEST_INTERVAL_S)
        survey = self._current_survey()
        if chosen := await inquiry.find_sandbox_to_end(survey):
            sandbox, fault = chosen
            self._end(sandbox, fault, survey.footprints[sandbox].held, survey.kind)
            with trio.move_on_after(_LONGEST_WAIT_FOR_SPACE_S):  # or others could lose writes
                while self.gauge.level < URGENT:
                    await trio.sleep(_SHORTEST_INTERVAL_S)

    async def _measure_ahead(self, sandboxes: Mapping[str, Sandbox]) -> None:
        """Measure the sandboxes without freezing them, to be ready for an inquiry."""
        survey = self._current_survey()
        for sandbox in await survey.begin_round(sandboxes.values()):
            if self._inquiry or survey.is_conclusive():
                break
            await survey.measure(sandbox)
        if self.gauge.level < 1 and survey.choose():
            self._begin_inquiry()

    def _end(self, sandbox: Sandbox, fault: Fault, held: float, kind: int) -> None:
        amount = f"{held:.0f} entries" if kind == ENTRIES else f"{held / 2**20:.0f} MiB"
        detail = f"it held at least {amount}"
        log.warning("disk filled", extra={"sandbox": sandbox.info.id, "cause": detail})
        if fault == "agent":
            sandbox.end("disk_full", fault, detail)
        elif sandbox.info.disk_limit_mb is not None:
            sandbox.end("node_disk_full", fault, f"{detail}, within its limit")
        else:
            sandbox.end("node_disk_full", fault, f"{detail}, the most of any sandbox")
        self._removal = _Removal(sandbox, time.monotonic(), time.monotonic())

    def _is_space_returning(self) -> bool:
        """Return whether the space of the sandbox that was last ended may still be coming back.

        The kernel goes on freeing a sandbox's files for a while after they have been removed.
        """
        if removal := self._removal:
            now = time.monotonic()
            if not removal.sandbox.gone.is_set() or self._is_cleaning():
                removal.last_busy_at = now
            give_up_at = min(
                removal.last_busy_at + _FREEING_DELAY_S, removal.ended_at + _LONGEST_REMOVAL_S
            )
            if self.gauge.level >= 2 or now > give_up_at:
                self._removal = None
        return self._removal is not None

    async def _keep_looking(self, on_tick: Callable[[], None]) -> None:
        while True:
            self._look()
            self.gauge.remember()
            self._publish_reserve()
            on_tick()
            seconds_to_fill = self.free[BYTES] / _FASTEST_BYTES_PER_S
            await trio.sleep(min(max(seconds_to_fill, _SHORTEST_INTERVAL_S), _LONGEST_INTERVAL_S))

    async def _keep_measuring(self, sandboxes: Mapping[str, Sandbox]) -> None:
        """Carry out each inquiry, and between them measure ahead while the disk is short."""
        measured_level = math.inf
        next_due_at = math.inf
        while True:
            self._rounds_begun += 1
            level = self.gauge.level
            began = time.monotonic()
            is_returning = self._is_space_returning()
            has_changed = abs(level - measured_level) > STEP or (level < 1 and began > next_due_at)
            if inquiry := self._inquiry:
                try:
                    await self._inquire(inquiry)
                finally:
                    self._inquiry = None
                    self._inquiry_began = trio.Event()
                    inquiry.finish()
            elif level >= 2:
                self._survey = None
                measured_level = math.inf
            elif has_changed and not is_returning:
                await self._measure_ahead(sandboxes)
                now = time.monotonic()
                measured_level = level
                next_due_at = now + _SURVEY_INTERVAL_S + 10 * (now - began)
            self._rounds_ended += 1
            self._round_ended.unpark_all()
            with trio.move_on_after(_LONGEST_INTERVAL_S):
                await self._inquiry_began.wait()

    async def _end_holds(self, sandboxes: Mapping[str, Sandbox]) -> None:
        """Judge the disk, then release the sandboxes that aether held while no daemon ran."""
        await self.catch_up()
        for sandbox in sandboxes.values():
            sandbox.aether.end_disk_hold()

    async def run(
        self,
        sandboxes: Mapping[str, Sandbox],
        is_cleaned_up: Callable[[], bool],
        on_tick: Callable[[], None],
    ) -> None:
        """Watch the disk for ever, and call `on_tick` after each look.

        `is_cleaned_up` returns whether the files of all ended sandboxes have been removed.
        """
        self._sandboxes = sandboxes
        self._is_cleaning = lambda: not is_cleaned_up()
        self._look()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_looking, on_tick)
            nursery.start_soon(self._end_holds, sandboxes)
            await self._keep_measuring(sandboxes)
