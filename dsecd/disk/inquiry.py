"""Searches for the cause of one shortage on the node's disk."""

import logging
import time

import trio

from dsec.dsecd.disk.gauge import BYTES, STEP, DiskGauge
from dsec.dsecd.disk.history import FROZEN_CAUSE, DiskHistory
from dsec.dsecd.disk.survey import DiskSurvey
from dsec.dsecd.disk.writers import AllWriters, Suspect
from libdsec.results import Fault

log = logging.getLogger("dsec.disk")

URGENT = 1 / 2
"""Below this many reserves, no sandbox may run until the cause is known."""
_MAX_SANDBOXES_TO_WEIGH = 8
_WEIGHED_CAUSE = "its processes were killed while the node looked for what was filling its disk"


class Inquiry:
    """Measures the sandboxes once less than the reserve is free, and names the one to end.

    Each is frozen while it is measured, and a large one stays so. If the disk goes on filling, all
    are frozen. The neighbours then write nothing that could be lost, and whoever took the space
    cannot give it back to escape the blame.
    """

    def __init__(self, writers: AllWriters, gauge: DiskGauge, history: DiskHistory) -> None:
        self.finished = trio.Event()
        self._writers = writers
        self._gauge = gauge
        self._history = history
        self._began = time.monotonic()
        self._first_level = gauge.level
        self._lowest_free = gauge.free[BYTES]
        self._has_frozen_all = False
        self._responsible: set[str] = set()
        """The ids of the sandboxes whose own doing the shortage was."""

    def follow_disk(self) -> None:
        """Freeze all sandboxes if the disk goes on filling. Call this after each look at it."""
        self._lowest_free = min(self._lowest_free, self._gauge.free[BYTES])
        if self._gauge.level < max(URGENT, self._first_level - 2 * STEP):
            self._freeze_all()

    def freeze(self, suspect: Suspect) -> None:
        self._writers.of(suspect).freeze(suspect.id)

    def _freeze_all(self) -> None:
        if not self._has_frozen_all:
            self._has_frozen_all = True
            for writers in self._writers.by_shard:
                writers.freeze_all()

    async def finish(self) -> None:
        """Thaw the sandboxes, and complete the history of the time that it took."""
        self._has_frozen_all = True  # so that a look at the disk meanwhile freezes none again
        delayed = {each for writers in self._writers.by_shard for each in await writers.thaw_all()}
        if delayed:
            self._history.add(FROZEN_CAUSE, self._began, time.monotonic(), only=delayed)
        for episode in self._history.since(self._began):
            episode.responsible |= self._responsible

    async def find_sandbox_to_end(self, survey: DiskSurvey) -> tuple[Suspect, Fault] | None:
        """Return the sandbox to end and whose fault that is, or None if none has the space."""
        has_recovered = False
        for suspect in await survey.begin_round():
            has_recovered = self._gauge.level >= 1
            if has_recovered or survey.is_conclusive():
                break
            self.freeze(suspect)
            is_large = await survey.measure(suspect)
            if not (is_large or self._has_frozen_all):
                self._writers.of(suspect).thaw(suspect.id)
        if self._gauge.look() >= 1 or has_recovered:
            await self._find_who_gave_back()
            return None
        chosen = await survey.choose()
        if (chosen is None or chosen[1] != "agent") and survey.is_unexplained():
            chosen = await self._look_for_hidden_files(survey)
            if chosen is None and self._gauge.level < 1:
                chosen = await survey.choose()
        if chosen and chosen[1] == "agent":
            self._responsible |= chosen[0].relatives
        return chosen

    async def _find_who_gave_back(self) -> None:
        """Find who is responsible when the space came back before it could be measured.

        That happens when a deleted file is closed. It is too little evidence to end a sandbox on,
        but one that has written as much gets no retry.
        """
        if not self._has_frozen_all:
            return  # nobody was harmed
        returned = max(self._gauge.free[BYTES] - self._lowest_free, self._gauge.reserve[BYTES])
        for suspect in await self._writers.suspects():
            if await self._writers.of(suspect).bytes_written(suspect.id) >= 0.75 * returned:
                self._responsible |= suspect.relatives

    def _is_space_returning(self) -> bool:
        self._gauge.look()
        return self._gauge.free[BYTES] - self._lowest_free > STEP * self._gauge.reserve[BYTES]

    async def _look_for_hidden_files(self, survey: DiskSurvey) -> tuple[Suspect, Fault] | None:
        """Return the sandbox that turns out to have filled the disk with files that are unseen."""
        suspects = [
            each
            for each in sorted(survey.footprints, key=lambda each: each.idle_s)
            if await self._writers.of(each).may_hide_files(each.id, survey.kind)
        ]
        for suspect in suspects[:_MAX_SANDBOXES_TO_WEIGH]:
            self._freeze_all()  # so that no other sandbox's deletions count as its own
            if self._is_space_returning():
                await survey.wait_until_steady()
            if self._gauge.look() >= 1:
                await self._find_who_gave_back()
                break
            log.warning("looking for hidden files", extra={"sandbox": suspect.id})
            began = time.monotonic()
            if await survey.weigh_by_killing(suspect) == "agent":
                return suspect, "agent"
            self._history.add(_WEIGHED_CAUSE, began, time.monotonic(), only={suspect.id})
        return None
