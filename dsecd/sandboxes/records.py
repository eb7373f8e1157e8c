"""Stores each sandbox's record, which is written before the sandbox is made and outlives it."""

import contextlib
import json
import logging
import os
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from dsec.dsecd.core.database import open_database
from dsec.dsecd.sandboxes.sandbox import Setup
from libdsec.errors import AlreadyExists, Unavailable
from libdsec.results import SandboxInfo, from_wire

FORMAT = 1
ENDED_KEPT = 200_000
"""A record is dropped once this many sandboxes have started or ended after its own did."""

_SPARE_BYTES = 4 << 20

log = logging.getLogger("dsec.records")

_SCHEMA = """
    CREATE TABLE sandboxes (
        id TEXT PRIMARY KEY, info TEXT NOT NULL, setup TEXT,
        ended_at REAL, reason TEXT, fault TEXT, detail TEXT
    )
"""
_SELECT = "SELECT info, ended_at, reason, fault, detail FROM sandboxes WHERE ended_at IS NOT NULL"


def _running(database: sqlite3.Connection) -> list[tuple[SandboxInfo, Setup]]:
    rows = database.execute("SELECT info, setup FROM sandboxes WHERE ended_at IS NULL")
    return [
        (from_wire(SandboxInfo, json.loads(info)), from_wire(Setup, json.loads(setup)))
        for info, setup in rows
    ]


def _check(database: sqlite3.Connection) -> None:
    (verdict,) = database.execute("PRAGMA quick_check(1)").fetchone()
    if verdict != "ok":
        raise sqlite3.DatabaseError(verdict)
    _running(database)  # to find out now whether they can be read


def _encoded(info: SandboxInfo) -> str:
    """Encode a sandbox's info for the database, always as running.

    Only aether knows whether it is paused, and its ending has columns of its own.
    """
    return json.dumps(vars(info) | {"state": "running"}, default=vars)


def _ended_info(row: tuple[str, float, str, str, str | None]) -> SandboxInfo:
    ending = dict(zip(("ended_at", "reason", "fault", "detail"), row[1:], strict=True))
    return from_wire(SandboxInfo, json.loads(row[0]) | ending | {"state": "ended"})


class Records:
    """The SQLite database of the node's sandboxes, running and ended.

    A new daemon adopts the running ones from it. A damaged file is set aside.
    """

    def __init__(self, path: Path | None, shard_count: int = 1) -> None:
        """Open one shard's file. A supervisor has no sandboxes, and so no `path`."""
        self.kept = ENDED_KEPT // shard_count
        self._next_pruning = 0
        self._failing = False
        self._spare = path.with_suffix(".spare") if path else None
        self._unwritten_endings: dict[str, SandboxInfo] = {}
        self._unwritten_updates: dict[str, tuple[SandboxInfo, Setup]] = {}
        self._database = open_database(path or Path(":memory:"), FORMAT, _SCHEMA, _check)
        self._database.isolation_level = None  # Each statement is its own transaction.
        self._database.execute("PRAGMA secure_delete = ON")

    def running(self) -> list[tuple[SandboxInfo, Setup]]:
        return _running(self._database)

    def _claim_spare(self) -> None:
        """Set aside space to give up when the disk is full, so that endings can be written."""
        assert self._spare
        with contextlib.suppress(OSError), self._spare.open("ab") as spare:
            os.posix_fallocate(spare.fileno(), 0, _SPARE_BYTES)

    def close(self) -> None:
        self.catch_up()
        self._database.close()
        if self._spare:
            self._spare.unlink(missing_ok=True)

    def add(self, info: SandboxInfo, setup: Setup) -> None:
        """Record a new sandbox, and now and then drop the oldest records of ended ones."""
        self.catch_up()  # Endings that a full disk has held back come before any new record.
        values = (info.id, _encoded(info), json.dumps(vars(setup)))
        try:
            row = self._database.execute(
                "INSERT INTO sandboxes (id, info, setup) VALUES (?, ?, ?)", values
            ).lastrowid
        except sqlite3.IntegrityError:
            raise AlreadyExists(f"there has been a sandbox {info.id}") from None
        except sqlite3.Error as error:
            raise Unavailable(f"the node cannot write its records: {error}") from None
        if row and row >= self._next_pruning:
            self._claim_spare()
            self._next_pruning = row + 256
            self._change(
                "DELETE FROM sandboxes WHERE rowid < ? AND ended_at IS NOT NULL", row - self.kept
            )

    def update(self, info: SandboxInfo, setup: Setup) -> None:
        """Rewrite a sandbox's record, or raise Unavailable."""
        if not self._write(info, setup):
            raise Unavailable("the node cannot write its records")

    def update_soon(self, info: SandboxInfo, setup: Setup) -> None:
        """Rewrite a record. On a full disk it is held in memory until `catch_up` can write it."""
        if not self._write(info, setup):
            self._unwritten_updates[info.id] = (info, setup)

    def _write(self, info: SandboxInfo, setup: Setup) -> bool:
        self._unwritten_updates.pop(info.id, None)
        stored_setup = None if info.state == "ended" else json.dumps(vars(setup))
        statement = "UPDATE sandboxes SET info = ?, setup = ? WHERE id = ?"
        return self._change(statement, _encoded(info), stored_setup, info.id)

    def forget(self, sandbox_id: str) -> None:
        self._unwritten_endings.pop(sandbox_id, None)
        self._unwritten_updates.pop(sandbox_id, None)
        self._change("DELETE FROM sandboxes WHERE id = ?", sandbox_id)

    def end(self, info: SandboxInfo) -> None:
        """Record an ending. On a full disk it is held in memory until `catch_up` can write it."""
        self._unwritten_endings[info.id] = info
        self.catch_up()

    def catch_up(self) -> None:
        """Try to write the updates and the endings that are held in memory."""
        for info, setup in [*self._unwritten_updates.values()]:
            self.update_soon(info, setup)
        for info in [*self._unwritten_endings.values()]:
            # A new rowid makes it the newest, so that a long-lived one is not the next forgotten.
            if not self._change(
                "UPDATE sandboxes SET ended_at = ?, reason = ?, fault = ?, detail = ?, "
                "info = coalesce(?, info), setup = NULL, "
                "rowid = (SELECT max(rowid) + 1 FROM sandboxes) WHERE id = ?",
                info.ended_at,
                info.reason,
                info.fault,
                info.detail,
                _encoded(info) if info.platform_faults else None,
                info.id,
            ):
                return
            del self._unwritten_endings[info.id]

    def distribute(self, home_of: Callable[[str], "Records"]) -> None:
        """Move each record that belongs in another shard's file there, keeping their order.

        Records are added there before they are deleted here, so a move that is cut short can be
        done again.
        """
        leaving = defaultdict[Records, list[Sequence[object]]](list)
        for row in self._database.execute("SELECT * FROM sandboxes ORDER BY rowid"):
            if (home := home_of(row[0])) is not self:
                leaving[home].append(row)
        for home, rows in leaving.items():
            home._in_one_transaction("REPLACE INTO sandboxes VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
            self._in_one_transaction("DELETE FROM sandboxes WHERE id = ?", [x[:1] for x in rows])
        self.erase_old_versions()

    def _in_one_transaction(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        try:
            with self._database:
                self._database.execute("BEGIN")
                self._database.executemany(statement, rows)
        except sqlite3.Error as error:
            raise Unavailable(f"the node cannot write its records: {error}") from None

    def erase_old_versions(self) -> None:
        """Empty the write-ahead log, which still has the secrets of sandboxes that have ended."""
        self._change("PRAGMA wal_checkpoint(TRUNCATE)")

    def ended(self, least: str, below: str, most: int) -> list[SandboxInfo]:
        """Return up to `most` ended sandboxes with `least <= id < below`, in order of id."""
        query = f"{_SELECT} AND id >= ? AND id < ? ORDER BY id LIMIT ?"
        infos = [*map(_ended_info, self._database.execute(query, (least, below, most)))]
        infos += (info for info in self._unwritten_endings.values() if least <= info.id < below)
        return sorted(infos, key=lambda info: info.id)[:most]

    def latest_ended(self, since: float) -> Iterator[list[str]]:
        """Yield the ids of the sandboxes that ended after a time, in pages, the latest first.

        Graders are left out, and so are those that have moved to another node.
        """
        below = 1 << 62
        while rows := self._database.execute(
            "SELECT rowid, id FROM sandboxes WHERE rowid < ? AND ended_at > ? "
            "AND reason != 'moved' AND json_extract(info, '$.graded') IS NULL "
            "ORDER BY rowid DESC LIMIT 256",
            (below, since),
        ).fetchall():
            below = rows[-1][0]
            yield [sandbox_id for _, sandbox_id in rows]

    def _change(self, statement: str, *values: object) -> bool:
        """Run a statement, and return whether it succeeded.

        This never raises for the database's errors, since those must not keep a sandbox from
        ending.
        """
        try:
            self._database.execute(statement, values)
        except sqlite3.Error as error:
            if self._spare and self._spare.exists():
                self._spare.unlink()
                self._next_pruning = 0
                return self._change(statement, *values)
            if not self._failing:
                log.error("cannot write the records", extra={"cause": str(error)})
            self._failing = True
        else:
            self._failing = False
        return not self._failing
