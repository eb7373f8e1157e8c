"""Where creates have gone. Coordinators keep no such record, so each node keeps a share."""

import contextlib
import hashlib
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from dsec.dsecd.core.database import open_database
from libdsec.errors import Unavailable

FORMAT = 1
_REQUEST_LIFE_S, _KEY_LIFE_S = 3600, 90 * 86400
_SCHEMA = """
    CREATE TABLE claims (digest BLOB PRIMARY KEY, node TEXT, attempt INTEGER, until REAL);
    CREATE INDEX by_end ON claims (until)
"""
_PUT = """
    INSERT INTO claims VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET until = excluded.until,
        node = iif(excluded.attempt > attempt, excluded.node, node),
        attempt = max(excluded.attempt, attempt)
    RETURNING node, attempt
"""
_LIST = """
    SELECT digest, node, attempt, until > :now + :request_life FROM claims
    WHERE digest > :after AND node != '' AND (
        until BETWEEN :now AND :now + :request_life OR until > :now - :within_s + :key_life
    )
    ORDER BY digest LIMIT 1024
"""

Claim = tuple[bytes, str, int, bool]
"""The digest of a request's id, a key or a group; a node; which try it is; whether it lasts."""


def _digest_of_refusal(claim: Claim) -> bytes:
    return hashlib.blake2s(b"refused %d" % claim[2], key=claim[0], digest_size=16).digest()


class Claims:
    def __init__(self, path: Path) -> None:
        self._database = open_database(path, FORMAT, _SCHEMA)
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

    def list_recent(self, after: bytes, within_s: float) -> list[Claim]:
        """The next page of the requests' claims, and of the lasting ones made in that time."""
        values = {"after": after, "within_s": within_s, "now": time.time()}
        values |= {"request_life": _REQUEST_LIFE_S, "key_life": _KEY_LIFE_S}
        with self._changing() as database:
            rows = database.execute(_LIST, values).fetchall()
        return [(digest, node, attempt, bool(lasts)) for digest, node, attempt, lasts in rows]

    def note_refusal(self, claim: Claim) -> None:
        """Remember that this node has refused that try, as a claim that names no node."""
        with contextlib.suppress(Unavailable):
            self.put([(_digest_of_refusal(claim), "", 0, claim[3])])

    def has_refused(self, claim: Claim) -> bool:
        with contextlib.suppress(Unavailable):
            return bool(self.look([_digest_of_refusal(claim)]))
        return False

    def tidy(self) -> None:
        with contextlib.suppress(Unavailable), self._changing() as database:
            database.execute("DELETE FROM claims WHERE until < ?", (time.time(),))
