"""Keeps each sandbox's summary up to date, and answers questions about jobs."""

import contextlib
import dataclasses
import itertools
import logging
import sqlite3
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.outcomes import rules
from dsec.dsecd.outcomes.index import CallKind, Category, Position, SummaryIndex, position_of
from dsec.dsecd.sandboxes.records import Records
from dsec.dsecd.trajectories.directory import Trajectories
from dsec.dsecd.trajectories.secrets import Secrets
from libdsec.errors import DSecError, Unavailable
from libdsec.results import SandboxInfo, from_wire
from libdsec.summaries import EVERYTHING, SandboxSummary

log = logging.getLogger("dsec.records")

_WRITE_DELAY_S = 1
_AT_ONCE = 32
"""The event loop gets its turn after this many summaries."""
_PRUNE_INTERVAL_S = 600
_RECOVERY_WAIT_S = 10
_RECOVERY_DEPTH = 16384
"""An earlier daemon can have left unfinished only the last of the sandboxes that it saw end."""


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which summaries a listing wants. A project or a job of None stands for all."""

    project: str | None
    job: str | None
    categories: Sequence[str]
    since: float
    until: float
    limit: int


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise Unavailable(f"the node cannot read its summaries: {error}") from None


class Outcomes:
    """One shard's summaries.

    Changes are gathered in memory and written together, so that a create waits for none. A new
    daemon can tell the rest from the records and the logs, but for verdicts and rewards, which are
    therefore written at once.
    """

    def __init__(
        self, path: Path | None, records: Records, trajectories: Trajectories, retention_s: float
    ) -> None:
        try:
            self._index = SummaryIndex(path)
        except sqlite3.OperationalError as error:  # A full disk must not keep the node down.
            log.error("summaries are kept only in memory", extra={"cause": str(error)})
            self._index = SummaryIndex(None)
        self._records = records
        self._trajectories = trajectories
        self._retention_s = retention_s
        self._unwritten: dict[str, SandboxSummary] = {}
        self._calls = Counter[CallKind]()
        self._has_changes = trio.Event()
        self._is_recovered = trio.Event()
        self._is_failing = False

    def close(self) -> None:
        self._write([*self._unwritten])
        self._index.close()

    # Changes.

    def get(self, sandbox_id: str) -> SandboxSummary | None:
        with contextlib.suppress(sqlite3.Error):
            found = self._unwritten.get(sandbox_id) or self._index.get(sandbox_id)
            return found and rules.concluded(found)
        return None

    def _hold(self, summary: SandboxSummary) -> None:
        self._unwritten[summary.id] = summary
        self._has_changes.set()

    def note_new(self, info: SandboxInfo) -> None:
        if not info.graded:
            self._hold(SandboxSummary(**rules.facts_of(info)))

    def note(self, info: SandboxInfo, *, waited_s: float = 0, **facts: Any) -> None:
        """Bring a summary up to date with a sandbox's info and further facts, and add a wait."""
        if info.reason == "moved":  # Its new node counts it.
            self._unwritten.pop(info.id, None)
            with contextlib.suppress(sqlite3.Error):
                self._index.remove([info.id])
        elif not info.graded:
            earlier = self._unwritten.get(info.id) or self.get(info.id)
            fields = (vars(earlier) if earlier else {}) | rules.facts_of(info) | facts
            fields["waited_s"] = fields.get("waited_s", 0) + waited_s
            self._hold(from_wire(SandboxSummary, fields))

    def note_now(self, info: SandboxInfo, **facts: Any) -> None:
        self.note(info, **facts)
        self._write([info.id])

    def note_events(self, sandbox_id: str, events: Iterable[tuple[str, str]]) -> None:
        """Add events, each as its kind and its subject."""
        if summary := self._unwritten.get(sandbox_id) or self.get(sandbox_id):
            names = {*summary.events, *itertools.starmap(rules.event_name, events)}
            if len(names) > len(summary.events):
                self._hold(dataclasses.replace(summary, events=sorted(names)))

    def amend(self, sandbox_id: str, **facts: Any) -> None:
        """Change a summary at once, if there is one."""
        if summary := self.get(sandbox_id):
            self._hold(dataclasses.replace(summary, **facts))
            self._write([sandbox_id])

    def count_call(self, kind: CallKind) -> None:
        self._calls[kind] += 1
        self._has_changes.set()

    # Writing.

    def _write(self, ids: Sequence[str]) -> None:
        """Write some summaries, and all counts. On a full disk they stay in memory."""
        summaries = [rules.concluded(self._unwritten[x]) for x in ids if x in self._unwritten]
        try:
            self._index.write(summaries, self._calls)
        except sqlite3.Error as error:
            if not self._is_failing:
                log.error("cannot write the summaries", extra={"cause": str(error)})
            self._is_failing = True
            return
        self._is_failing = False
        self._calls.clear()
        for each in summaries:
            del self._unwritten[each.id]

    async def _write_all(self) -> None:
        ids = [*self._unwritten]
        for start in range(0, len(ids) or 1, _AT_ONCE):
            self._write(ids[start : start + _AT_ONCE])
            await trio.lowlevel.checkpoint()

    async def _prune(self) -> None:
        before = time.time() - self._retention_s
        with contextlib.suppress(sqlite3.Error):
            self._index.forget_calls(before)
            ids = self._index.expired(before, self._records.kept)
            for start in range(0, len(ids), _AT_ONCE):
                self._index.remove(ids[start : start + _AT_ONCE])
                await trio.lowlevel.checkpoint()

    async def run(self, adopted: Sequence[str]) -> None:
        """Complete what an earlier daemon has left, and write and prune for ever."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._recover, adopted)
            interval_s = min(self._retention_s / 4, _PRUNE_INTERVAL_S)
            while True:
                await self._prune()
                with trio.move_on_after(interval_s):
                    while True:
                        await self._has_changes.wait()
                        await trio.sleep(_WRITE_DELAY_S)
                        self._has_changes = trio.Event()
                        await self._write_all()
                if self._unwritten or self._calls:
                    await self._write_all()

    # Recovering.

    async def _read_events(self, sandbox_id: str) -> None:
        with contextlib.suppress(DSecError, OSError):
            if trajectory := self._trajectories.find(sandbox_id):
                rows = await run_blocking(trajectory.events)
                self.note_events(sandbox_id, ((row.kind, row.subject) for row in rows))

    async def take_over(self, info: SandboxInfo) -> None:
        """Complete the summary of a VM that has moved here, from the log that has come with it."""
        await self._read_events(info.id)
        with contextlib.suppress(DSecError, OSError):
            if trajectory := self._trajectories.find(info.id):
                verdict, reward = await run_blocking(trajectory.last_grades)
                facts = rules.facts_of_verdict(verdict, Secrets()) if verdict else {}
                self.amend(info.id, reward=reward, **facts)

    async def _recover(self, adopted: Sequence[str]) -> None:
        complete = 0
        with contextlib.suppress(sqlite3.Error):
            for ids in self._records.latest_ended(time.time() - self._retention_s):
                known = self._index.have_ended(ids)
                complete = complete + len(ids) if len(known) == len(ids) else 0
                for each in (x for x in ids if x not in known):
                    for info in self._records.ended(each, each + " ", 1):
                        self.note(info)
                    await self._read_events(each)
                await trio.lowlevel.checkpoint()
                if complete >= _RECOVERY_DEPTH:
                    break
        for each in adopted:
            await self._read_events(each)
        self._is_recovered.set()

    # Questions.

    async def _catch_up(self) -> None:
        with trio.move_on_after(_RECOVERY_WAIT_S):
            await self._is_recovered.wait()
        await self._write_all()
        if self._is_failing:
            raise Unavailable("the node cannot write its summaries, so the counts would be wrong")

    async def categories(
        self, project: str | None, job: str | None, max_ids: int
    ) -> list[Category]:
        """Return the categories of one job with their ids, or of all jobs without."""
        await self._catch_up()
        with _reading():
            categories = self._index.categories(project, job)
            if job is None or not max_ids:
                return categories
            # No other task runs meanwhile, so that the ids agree with the counts.
            return [
                dataclasses.replace(each, ids=self._index.ids_in(each, max_ids))
                if each.name != EVERYTHING
                else each
                for each in categories
            ]

    async def select(self, wanted: Selection) -> list[SandboxSummary]:
        """Return the selected summaries, up to the limit for each job."""
        await self._catch_up()
        found = []
        with _reading():
            for category in [
                *self._index.smallest_categories(wanted.project, wanted.job, wanted.categories)
            ]:
                found += await self._select_in(category, wanted)
        return found

    async def _select_in(self, category: Category, wanted: Selection) -> list[SandboxSummary]:
        found: dict[str, SandboxSummary] = {}
        others = {*wanted.categories} - {category.name}
        after = Position()
        while len(found) < wanted.limit and (
            page := self._index.page(category, after, 2 * _AT_ONCE)
        ):
            for each in page:
                is_in_categories = not others or others <= rules.categories_of(each).keys()
                if is_in_categories and wanted.since <= each.created_at <= wanted.until:
                    found[each.id] = each
            after = position_of(page[-1])
            await trio.lowlevel.checkpoint()
        return [*found.values()][: wanted.limit]
