"""Stores one shard's summaries, so that a job's counts cost the same however large the job is."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dsec.dsecd.core.database import open_database
from dsec.dsecd.outcomes import rules
from libdsec.results import from_wire
from libdsec.summaries import EVERYTHING, SandboxSummary

FORMAT = 1
MAX_ERRORS = 100
"""A shard reports only this many of a job's errors, which are its commonest."""

# `members` says which sandbox is in which category, in the order of a listing. `categories` has
# their sums, and also counts function calls, which have no members. The job '' stands for none.
_SCHEMA = """
    CREATE TABLE summaries (id TEXT PRIMARY KEY, ended_at REAL, summary TEXT NOT NULL);
    CREATE INDEX by_end ON summaries (ended_at);
    CREATE TABLE members (
        job TEXT, project TEXT, name TEXT, place REAL, id TEXT,
        PRIMARY KEY (job, project, name, place, id)
    ) WITHOUT ROWID;
    CREATE TABLE categories (
        job TEXT, project TEXT, name TEXT, size INTEGER, total REAL, last_at REAL,
        PRIMARY KEY (job, project, name)
    ) WITHOUT ROWID
"""
_ADD_TO_CATEGORY = """
    INSERT INTO categories VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
    size = size + excluded.size, total = total + excluded.total,
    last_at = max(last_at, excluded.last_at)
"""
_IN_CATEGORY = "job = ? AND project = ? AND name = ?"
_SUSPECTS_LEAD_S = 2.0**32


class CallKind(NamedTuple):
    """What the function calls have in common that are counted together."""

    job: str
    project: str
    outcome: str


@dataclass(frozen=True)
class Category:
    """One shard's part of one of a job's categories."""

    job: str
    project: str
    name: str
    size: int
    total: float
    last_at: float
    ids: Sequence[str] = ()


class Position(NamedTuple):
    """A place in a category's listing, after which the next page begins."""

    place: float = float("-inf")
    id: str = ""


def position_of(summary: SandboxSummary) -> Position:
    lead = _SUSPECTS_LEAD_S if summary.is_suspect else 0
    return Position(-summary.created_at - lead, summary.id)


def _decoded(text: str) -> SandboxSummary:
    return from_wire(SandboxSummary, json.loads(text))


class SummaryIndex:
    """The SQLite database of one shard's summaries. Its methods raise `sqlite3.Error`."""

    def __init__(self, path: Path | None) -> None:
        self._database = open_database(path or Path(":memory:"), FORMAT, _SCHEMA)

    def close(self) -> None:
        self._database.close()

    # Writing.

    def write(self, summaries: Iterable[SandboxSummary], calls: Mapping[CallKind, int]) -> None:
        """Add or replace summaries, and count function calls: all of that, or none."""
        with self._database as database:
            for summary in summaries:
                self._remove(summary.id)
                row = (summary.id, summary.ended_at, json.dumps(vars(summary)))
                database.execute("INSERT INTO summaries VALUES (?, ?, ?)", row)
                members = self._count(summary, 1)
                database.executemany("INSERT INTO members VALUES (?, ?, ?, ?, ?)", members)
            for (job, project, outcome), count in calls.items():
                category = (job, project, f"call:{outcome}", count, 0, time.time())
                database.execute(_ADD_TO_CATEGORY, category)

    def remove(self, ids: Iterable[str]) -> None:
        with self._database:
            for each in ids:
                self._remove(each)

    def _remove(self, sandbox_id: str) -> None:
        if summary := self.get(sandbox_id):
            database = self._database
            members = self._count(summary, -1)
            database.execute("DELETE FROM summaries WHERE id = ?", (sandbox_id,))
            database.executemany(
                f"DELETE FROM members WHERE {_IN_CATEGORY} AND place = ? AND id = ?", members
            )
            database.executemany(
                f"DELETE FROM categories WHERE {_IN_CATEGORY} AND size = 0",
                [x[:3] for x in members],
            )

    def _count(self, summary: SandboxSummary, sign: int) -> list[tuple[str, str, str, float, str]]:
        """Add a sandbox to its categories' sums, or take it away. Return its rows of `members`."""
        job, project = summary.job or "", summary.project
        categories = rules.categories_of(summary)
        self._database.executemany(
            _ADD_TO_CATEGORY,
            [(job, project, k, sign, sign * v, summary.created_at) for k, v in categories.items()],
        )
        return [(job, project, name, *position_of(summary)) for name in categories]

    def expired(self, before: float, kept: int) -> list[str]:
        """Return the sandboxes that ended before that time, or before the latest `kept`."""
        query = "SELECT ended_at FROM summaries ORDER BY ended_at DESC LIMIT 1 OFFSET ?"
        (oldest,) = self._database.execute(query, (kept,)).fetchone() or (None,)
        query = "SELECT id FROM summaries WHERE ended_at <= ?"
        return [each for (each,) in self._database.execute(query, (max(before, oldest or 0),))]

    def forget_calls(self, before: float) -> None:
        """Drop the counts of function calls of each job that has been quiet since that time."""
        with self._database as database:
            database.execute(
                "DELETE FROM categories WHERE name GLOB 'call:*' AND (job, project) IN "
                "(SELECT job, project FROM categories GROUP BY 1, 2 HAVING max(last_at) < ?)",
                (before,),
            )

    def distribute(self, home_of: Callable[[str], "SummaryIndex"]) -> None:
        """Move each summary that belongs in another shard's file there. This can be repeated."""
        ids = [each for (each,) in self._database.execute("SELECT id FROM summaries")]
        leaving = [each for each in ids if home_of(each) is not self]
        for home in {*map(home_of, leaving)}:
            home.write(filter(None, (self.get(x) for x in leaving if home_of(x) is home)), {})
        self.remove(leaving)

    def give_calls_to(self, other: "SummaryIndex") -> None:
        query = "DELETE FROM categories WHERE name GLOB 'call:*' RETURNING *"
        with self._database as own, other._database as others:
            others.executemany(_ADD_TO_CATEGORY, own.execute(query).fetchall())

    # Reading.

    def get(self, sandbox_id: str) -> SandboxSummary | None:
        query = "SELECT summary FROM summaries WHERE id = ?"
        row = self._database.execute(query, (sandbox_id,)).fetchone()
        return _decoded(row[0]) if row else None

    def have_ended(self, ids: Sequence[str]) -> set[str]:
        """Return those of the sandboxes whose summaries are of their ends."""
        marks = ", ".join("?" * len(ids))
        query = f"SELECT id FROM summaries WHERE id IN ({marks}) AND ended_at IS NOT NULL"
        return {each for (each,) in self._database.execute(query, ids)}

    def _select_categories(
        self, project: str | None, condition: str, *values: object
    ) -> list[Category]:
        query = f"SELECT * FROM categories WHERE project = coalesce(?, project) AND {condition}"
        return [Category(*row) for row in self._database.execute(query, (project, *values))]

    def categories(self, project: str | None, job: str | None) -> list[Category]:
        """Return a job's categories, or those of all jobs less their errors, with no ids."""
        if job is None:
            return self._select_categories(project, "job != '' AND name NOT GLOB 'error:*'")
        commonest = f"job = ? AND name GLOB 'error:*' ORDER BY size DESC LIMIT {MAX_ERRORS}"
        others = self._select_categories(project, "job = ? AND name NOT GLOB 'error:*'", job)
        return others + self._select_categories(project, commonest, job)

    def ids_in(self, category: Category, most: int) -> list[str]:
        members = f"SELECT id FROM members WHERE {_IN_CATEGORY} ORDER BY place, id LIMIT ?"
        values = (category.job, category.project, category.name, most)
        (joined,) = self._database.execute(
            f"SELECT group_concat(id) FROM ({members})", values
        ).fetchone()
        return str(joined).split(",") if joined else []

    def smallest_categories(
        self, project: str | None, job: str | None, names: Sequence[str]
    ) -> Iterator[Category]:
        """Yield the smallest of the named categories, for each job that has them all."""
        for whole in self._select_categories(
            project, "job = coalesce(?, job) AND name = ?", job, EVERYTHING
        ):
            found = [
                category
                for name in {EVERYTHING, *names}
                for category in self._select_categories(
                    whole.project, "job = ? AND name = ?", whole.job, name
                )
            ]
            if len(found) == len({EVERYTHING, *names}):
                yield min(found, key=lambda category: category.size)

    def page(self, category: Category, after: Position, most: int) -> list[SandboxSummary]:
        """Return some of a category's summaries, in the order of a listing."""
        rows = self._database.execute(
            f"SELECT summary FROM members JOIN summaries USING (id) WHERE {_IN_CATEGORY} "
            "AND (place, members.id) > (?, ?) ORDER BY place, members.id LIMIT ?",
            (category.job, category.project, category.name, *after, most),
        )
        return [_decoded(text) for (text,) in rows]
