"""Where creates have gone. Coordinators keep no such record, so each node keeps a share."""

import contextlib
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from libdsec.errors import Unavailable, Unsupported

FORMAT = 1
_REQUEST_LIFE_S, _KEY_LIFE_S = 3600, 90 * 86400
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE claims (digest BLOB PRIMARY KEY, node TEXT, attempt INTEGER, until REAL);
    CREATE INDEX by_end ON claims (until);
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""
_PUT = """
    INSERT INTO claims VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET until = excluded.until,
        node = iif(excluded.attempt > attempt, excluded.node, node),
        attempt = max(excluded.attempt, attempt)
    RETURNING node, attempt
"""

Claim = tuple[bytes, str, int, bool]
"""The digest of a request's id, a key or a group; a node; which try it is; whether it lasts."""


def _open(path: Path) -> sqlite3.Connection:
    database = sqlite3.connect(path)
    database.executescript(
        "PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL;"
    )
    if (version := database.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
        raise Unsupported(f"{path} was written by a newer release; upgrade DSec")
    if not version:
        database.executescript(_SCHEMA)
    return database


class Claims:
    def __init__(self, path: Path) -> None:
        try:
            self._database = _open(path)
        except sqlite3.OperationalError:
            raise
        except sqlite3.DatabaseError:  # the host has crashed; another node has each claim too
            path.rename(path.with_suffix(".damaged"))
            self._database = _open(path)
        self.close = self._database.close

    @contextlib.contextmanager
    def _changing(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._database:
                yield self._database
        except sqlite3.Error as error:
            raise Unavailable(f"the node cannot keep its claims: {error}") from None

    def put(self, claims: Sequence[Claim]) -> list[tuple[str, int]]:
        """The latest try stands, and of equal ones the first. Gives what stands for each."""
        now = time.time()
        rows = ((*each[:3], now + (_KEY_LIFE_S if each[3] else _REQUEST_LIFE_S)) for each in claims)
        with self._changing() as database:
            return [database.execute(_PUT, row).fetchone() for row in rows]

    def look(self, digests: Sequence[bytes]) -> list[tuple[bytes, str, int]]:
        marks = ",".join("?" * len(digests))
        with self._changing() as database:
            query = f"SELECT digest, node, attempt FROM claims WHERE digest IN ({marks})"
            return database.execute(query, digests).fetchall()

    def tidy(self) -> None:
        with contextlib.suppress(Unavailable), self._changing() as database:
            database.execute("DELETE FROM claims WHERE until < ?", (time.time(),))
