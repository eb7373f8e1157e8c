"""Searches for the cause of one shortage on the node's disk."""

import logging
import time
from collections.abc import Iterable

import trio

from dsec.dsecd.common.blocking import run_cleanup
from dsec.dsecd.disk.gauge import BYTES, STEP, DiskGauge
from dsec.dsecd.disk.history import FROZEN_CAUSE, DiskHistory
from dsec.dsecd.disk.survey import DiskSurvey
from dsec.dsecd.sandboxes.sandbox import Sandbox
from libdsec.results import Fault

log = logging.getLogger("dsec.disk")

URGENT = 1 / 2
"""Below this many reserves, no sandbox may run until the cause is known."""
_HARMLESS_FREEZE_S = 1
_MAX_SANDBOXES_TO_WEIGH = 8
_WEIGHED_CAUSE = "its processes were killed while the node looked for what was filling its disk"


def _with_relatives(sandbox: Sandbox) -> set[str]:
    """Return the ids of the sandboxes that one agent's work runs in: its group, and any graded."""
    ids = {each.info.id for each in sandbox.members}
    if sandbox.info.graded:
        ids.add(sandbox.info.graded)
    return ids


class Inquiry:
    """Measures the sandboxes once less than the reserve is free, and names the one to end.

    Each is frozen while it is measured, and a large one stays so. If the disk goes on filling, all
    are frozen. The neighbours then write nothing that could be lost, and whoever took the space
    cannot give it back to escape the blame.
    """

    def __init__(
        self, sandboxes: Iterable[Sandbox], gauge: DiskGauge, history: DiskHistory
    ) -> None:
        self.finished = trio.Event()
        self._sandboxes = list(sandboxes)
        self._gauge = gauge
        self._history = history
        self._began = time.monotonic()
        self._first_level = gauge.level
        self._lowest_free = gauge.free[BYTES]
        self._frozen_since: dict[Sandbox, float] = {}
        self._has_frozen_all = False
        self._delayed: set[str] = set()
        """The ids of the sandboxes that were frozen for long enough to matter."""
        self._responsible: set[str] = set()
        """The ids of the sandboxes whose own doing the shortage was."""

    def follow_disk(self) -> None:
        """Freeze all sandboxes if the disk goes on filling. Call this after each look at it."""
        self._lowest_free = min(self._lowest_free, self._gauge.free[BYTES])
        if self._gauge.level < max(URGENT, self._first_level - 2 * STEP):
            self._freeze_all()

    def freeze(self, sandbox: Sandbox) -> None:
        if sandbox not in self._frozen_since:
            self._frozen_since[sandbox] = time.monotonic()
            sandbox.instance.freeze(True)

    def _thaw(self, sandbox: Sandbox) -> None:
        sandbox.instance.freeze(False)
        if time.monotonic() - self._frozen_since.pop(sandbox) >= _HARMLESS_FREEZE_S:
            self._delayed.add(sandbox.info.id)

    def _freeze_all(self) -> None:
        if not self._has_frozen_all:
            self._has_frozen_all = True
            for sandbox in sorted(self._sandboxes, key=Sandbox.last_used, reverse=True):
                self.freeze(sandbox)

    def finish(self) -> None:
        """Thaw the sandboxes, and complete the history of the time that it took."""
        for sandbox in list(self._frozen_since):
            self._thaw(sandbox)
        if self._delayed:
            self._history.add(FROZEN_CAUSE, self._began, time.monotonic(), only=self._delayed)
        for episode in self._history.since(self._began):
            episode.responsible |= self._responsible
        self.finished.set()

    async def find_sandbox_to_end(self, survey: DiskSurvey) -> tuple[Sandbox, Fault] | None:
        """Return the sandbox to end and whose fault that is, or None if none has the space."""
        has_recovered = False
        for sandbox in await survey.begin_round(self._sandboxes):
            has_recovered = self._gauge.level >= 1
            if has_recovered or survey.is_conclusive():
                break
            self.freeze(sandbox)
            is_large = await survey.measure(sandbox)
            if not (is_large or self._has_frozen_all):
                self._thaw(sandbox)
        if self._gauge.look() >= 1 or has_recovered:
            await self._find_who_gave_back()
            return None

        chosen = survey.choose()
        if (chosen is None or chosen[1] != "agent") and survey.is_unexplained():
            chosen = await self._look_for_hidden_files(survey)
            if chosen is None and self._gauge.level < 1:
                chosen = survey.choose()
        if chosen and chosen[1] == "agent":
            self._responsible |= _with_relatives(chosen[0])
        return chosen

    async def _find_who_gave_back(self) -> None:
        """Find who is responsible when the space came back before it could be measured.

        That happens when a deleted file is closed. It is too little evidence to end a sandbox on,
        but one that has written as much gets no retry.
        """
        if not self._has_frozen_all:
            return  # nobody was harmed
        returned = max(self._gauge.free[BYTES] - self._lowest_free, self._gauge.reserve[BYTES])
        for sandbox in self._sandboxes:
            if processes := sandbox.instance.host_processes:
                written = await run_cleanup(processes.bytes_written)
                if written >= 0.75 * returned:
                    self._responsible |= _with_relatives(sandbox)

    def _is_space_returning(self) -> bool:
        self._gauge.look()
        return self._gauge.free[BYTES] - self._lowest_free > STEP * self._gauge.reserve[BYTES]

    async def _look_for_hidden_files(self, survey: DiskSurvey) -> tuple[Sandbox, Fault] | None:
        """Return the sandbox that turns out to have filled the disk with files that are unseen."""
        suspects = [
            each
            for each in sorted(survey.footprints, key=Sandbox.last_used, reverse=True)
            if await survey.may_hide_files(each, is_frozen=each in self._frozen_since)
        ]
        for sandbox in suspects[:_MAX_SANDBOXES_TO_WEIGH]:
            self._freeze_all()  # so that no other sandbox's deletions count as its own
            if self._is_space_returning():
                await survey.wait_until_steady()
            if self._gauge.look() >= 1:
                await self._find_who_gave_back()
                break
            log.warning("looking for hidden files", extra={"sandbox": sandbox.info.id})
            began = time.monotonic()
            del self._frozen_since[sandbox]
            if await survey.weigh_by_killing(sandbox) == "agent":
                return sandbox, "agent"
            self._history.add(_WEIGHED_CAUSE, began, time.monotonic(), only={sandbox.info.id})
        return None
