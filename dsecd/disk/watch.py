"""Keeps sandboxes from filling the node's disk. `docs/operations.md` has the rules."""

import contextlib
import logging
import math
import time
from dataclasses import dataclass
from pathlib import Path

import trio
from trio.lowlevel import ParkingLot

from dsec.dsecd.common.board import Board, Figure
from dsec.dsecd.disk.gauge import BYTES, ENTRIES, FULL, STEP, DiskGauge
from dsec.dsecd.disk.history import DiskHistory, Episode
from dsec.dsecd.disk.inquiry import URGENT, Inquiry
from dsec.dsecd.disk.survey import DiskSurvey
from dsec.dsecd.disk.writers import AllWriters, Suspect
from dsec.isolation import disk_settings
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

    suspect: Suspect
    ended_at: float
    last_busy_at: float


class DiskWatch:
    """Looks at the disk's free space, and ends a sandbox that fills it. The supervisor has one.

    An `Inquiry` finds that sandbox when less than the reserve is free. Measuring is slow, so it
    starts at twice the reserve, and the inquiry can begin with the likely one.
    """

    _writers: AllWriters

    def __init__(self, directory: Path, gauge: DiskGauge, board: Board) -> None:
        """Watch the disk that holds `directory`, which is where containers keep their files."""
        self.gauge = gauge
        self.history = DiskHistory(directory)
        self._changes = board[Figure.DISK_CHANGES]
        """This rises whenever an inquiry begins or ends, and whenever the disk is seen full."""
        self._changes.of_node += 1
        self._directory = directory
        self._has_published_reserve = False
        self._publish_reserve()
        self._is_running = False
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

    async def wait_for_space(self) -> None:
        """Wait while the disk is short, and space may come of an inquiry or a removal."""
        while self.gauge.level < 2:
            await self._next_round()
            if not (self._removal or self._inquiry):
                break

    async def _next_round(self) -> None:
        """Wait for a whole round of `_keep_measuring` that begins after this call."""
        wanted = self._rounds_begun + 1
        while self._rounds_ended < wanted:
            await self._round_ended.park()

    async def catch_up(self, known: float) -> tuple[float, list[Episode] | None]:
        """Look at the disk now. If it is short, return only once the cause has been sought.

        Return the count of changes, and the whole history unless that count is the `known` one.
        """
        self._look()
        while self._inquiry:
            await self._inquiry.finished.wait()
            self._look()
        changes = self._changes.of_node
        return changes, None if changes == known else self.history.since(-math.inf)

    def _look(self) -> None:
        """Read the disk, record it if it is full, and begin an inquiry if it has fallen too low."""
        level = self.gauge.look()
        before, self._looked_at = self._looked_at, time.monotonic()
        if level < FULL:
            self.history.note_full(before, self._looked_at)
            self._changes.of_node += 1
        has_fallen = level < self._judged_level - STEP or level < FULL <= self._judged_level
        self._judged_level = max(self._judged_level, level)
        if level < 1 and has_fallen:
            self._begin_inquiry()
        if self._inquiry:
            self._inquiry.follow_disk()

    def _begin_inquiry(self) -> None:
        if self._inquiry or not self._is_running:
            return
        self._judged_level = self.gauge.level
        self._inquiry = Inquiry(self._writers, self.gauge, self.history)
        self._changes.of_node += 1
        if self._survey and self._survey.measuring:  # a tree can grow faster than it is measured
            self._inquiry.freeze(self._survey.measuring)
        self._inquiry_began.set()

    def _current_survey(self) -> DiskSurvey:
        if self._survey is None or self._survey.kind != self.gauge.scarcer_kind:
            self._survey = DiskSurvey(self.gauge, self._writers)
        return self._survey

    async def _inquire(self, inquiry: Inquiry) -> None:
        """End the sandbox that the shortage is due to, if there is one."""
        while await self._is_space_returning() and self.gauge.level < 1:
            await trio.sleep(_SHORTEST_INTERVAL_S)
        survey = self._current_survey()
        if chosen := await inquiry.find_sandbox_to_end(survey):
            suspect, fault = chosen
            await self._end(suspect, fault, survey.footprints[suspect].held, survey.kind)
            with trio.move_on_after(_LONGEST_WAIT_FOR_SPACE_S):  # or others could lose writes
                while self.gauge.level < URGENT:
                    await trio.sleep(_SHORTEST_INTERVAL_S)

    async def _measure_ahead(self) -> None:
        """Measure the sandboxes without freezing them, to be ready for an inquiry."""
        survey = self._current_survey()
        for suspect in await survey.begin_round():
            if self._inquiry or survey.is_conclusive():
                break
            await survey.measure(suspect)
        if self.gauge.level < 1 and await survey.choose():
            self._begin_inquiry()

    async def _end(self, suspect: Suspect, fault: Fault, held: float, kind: int) -> None:
        amount = f"{held:.0f} entries" if kind == ENTRIES else f"{held / 2**20:.0f} MiB"
        detail = f"it held at least {amount}"
        log.warning("disk filled", extra={"sandbox": suspect.id, "cause": detail})
        if fault != "agent":
            detail += ", within its limit" if suspect.has_limit else ", the most of any sandbox"
        reason = "disk_full" if fault == "agent" else "node_disk_full"
        await self._writers.of(suspect).end(suspect.id, reason, fault, detail)
        self._removal = _Removal(suspect, time.monotonic(), time.monotonic())

    async def _is_space_returning(self) -> bool:
        """Return whether the space of the sandbox that was last ended may still be coming back.

        The kernel goes on freeing a sandbox's files for a while after they have been removed.
        """
        if removal := self._removal:
            is_busy = await self._writers.of(removal.suspect).is_being_removed(removal.suspect.id)
            now = time.monotonic()
            if is_busy:
                removal.last_busy_at = now
            give_up_at = min(
                removal.last_busy_at + _FREEING_DELAY_S, removal.ended_at + _LONGEST_REMOVAL_S
            )
            if self.gauge.level >= 2 or now > give_up_at:
                self._removal = None
        return self._removal is not None

    async def _keep_looking(self) -> None:
        while True:
            self._look()
            self.gauge.remember()
            self._publish_reserve()
            seconds_to_fill = self.gauge.free[BYTES] / _FASTEST_BYTES_PER_S
            await trio.sleep(min(max(seconds_to_fill, _SHORTEST_INTERVAL_S), _LONGEST_INTERVAL_S))

    async def _keep_measuring(self) -> None:
        """Carry out each inquiry, and between them measure ahead while the disk is short."""
        measured_level = math.inf
        next_due_at = math.inf
        while True:
            self._rounds_begun += 1
            is_returning = await self._is_space_returning()
            level = self.gauge.level
            began = time.monotonic()
            has_changed = abs(level - measured_level) > STEP or (level < 1 and began > next_due_at)
            if inquiry := self._inquiry:
                try:
                    await self._inquire(inquiry)
                finally:
                    await inquiry.finish()
                    self._inquiry = None
                    self._inquiry_began = trio.Event()
                    self._changes.of_node += 1
                    inquiry.finished.set()
            elif level >= 2:
                self._survey = None
                measured_level = math.inf
            elif has_changed and not is_returning:
                await self._measure_ahead()
                now = time.monotonic()
                measured_level = level
                next_due_at = now + _SURVEY_INTERVAL_S + 10 * (now - began)
            self._rounds_ended += 1
            self._round_ended.unpark_all()
            with trio.move_on_after(_LONGEST_INTERVAL_S):
                await self._inquiry_began.wait()

    def start(self, writers: AllWriters, nursery: trio.Nursery) -> None:
        """Begin to watch the disk. Call this once the earlier sandboxes have been adopted."""
        self._writers = writers
        self._is_running = True
        self._look()
        nursery.start_soon(self._keep_looking)
        nursery.start_soon(self._keep_measuring)
