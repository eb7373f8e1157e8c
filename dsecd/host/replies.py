"""Stores the replies to requests that changed something, for a client that has to ask again."""

import logging
import sqlite3
from pathlib import Path
from typing import NamedTuple

import msgpack

from dsec.dsecd.core.database import open_database
from libdsec.errors import Unavailable

log = logging.getLogger("dsec.replies")

FORMAT = 1
KEPT = 200_000
_BYTES_FOR_ONE = 1024
"""A larger reply counts as several, so that the file stays near 200 MiB at most."""
_SCHEMA = "CREATE TABLE replies (request BLOB PRIMARY KEY, saved BLOB NOT NULL)"


class Saved(NamedTuple):
    """How a request ended: with its reply, or with Unavailable and that message."""

    reply: object
    error: str | None


class Replies:
    """Holds the last `KEPT` replies in a file, so that they outlast the daemon."""

    def __init__(self, path: Path, *, is_shared: bool = False) -> None:
        self._database = open_database(path, FORMAT, _SCHEMA, is_shared=is_shared)

    def close(self) -> None:
        self._database.close()

    def add(self, request: bytes, *, reply: object = None, error: str | None = None) -> None:
        """Save how a request ended. A failure to do so is only logged.

        The work has been done by now, so a full disk is no reason to hold back its reply.
        """
        saved = msgpack.packb((reply, error))
        try:
            with self._database:
                statement = (
                    "INSERT OR REPLACE INTO replies (rowid, request, saved) "
                    "SELECT coalesce(max(rowid), 0) + ?, ?, ? FROM replies"
                )
                weight = 1 + len(saved) // _BYTES_FOR_ONE
                row = self._database.execute(statement, (weight, request, saved)).lastrowid
                self._database.execute("DELETE FROM replies WHERE rowid <= ? - ?", (row, KEPT))
        except sqlite3.Error as failure:
            log.error("cannot save a reply", extra={"cause": str(failure)})

    def get(self, request: bytes) -> Saved | None:
        """Return how a request ended, or None if it is not on record."""
        try:
            query = "SELECT saved FROM replies WHERE request = ?"
            row = self._database.execute(query, (request,)).fetchone()
        except sqlite3.Error as error:
            raise Unavailable(f"the node cannot tell whether this has been done: {error}") from None
        return Saved(*msgpack.unpackb(row[0])) if row else None
