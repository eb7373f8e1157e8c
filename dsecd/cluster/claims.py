"""This node's share of the cluster's claims.

A claim is an idempotency record: it says to which node a create has gone, so that a repeat goes
there too. Coordinators keep no such records. `dsec.cluster.claims` explains which nodes hold each.
"""

import contextlib
import hashlib
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dsec.dsecd.core.database import open_database
from libdsec.errors import Unavailable

FORMAT = 1
_REQUEST_LIFE_S = 3600
_KEY_LIFE_S = 90 * 86400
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


class Claim(NamedTuple):
    """The record that a request, a key or a group went to a node. It is sent as an array."""

    digest: bytes
    node_id: str
    attempt: int
    is_lasting: bool
    """True for a key or a group, whose claim is kept much longer than a request's."""

    @classmethod
    def from_wire(cls, fields: list[Any]) -> "Claim":
        digest, node_id, attempt, is_lasting, *_ = fields
        return cls(digest, node_id, attempt, is_lasting)


def _digest_of_refusal(claim: Claim) -> bytes:
    return hashlib.blake2s(b"refused %d" % claim.attempt, key=claim.digest, digest_size=16).digest()


class Claims:
    """The database of claims. If it fails, a method raises Unavailable unless it says otherwise."""

    def __init__(self, path: Path, *, is_shared: bool = False) -> None:
        self._database = open_database(path, FORMAT, _SCHEMA, is_shared=is_shared)
        self.close = self._database.close

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._database:
                yield self._database
        except sqlite3.Error as error:
            raise Unavailable(f"the node cannot keep its claims: {error}") from None

    def put(self, claims: Sequence[Claim]) -> list[tuple[str, int]]:
        """Store the claims, and return the node's id and the attempt that win for each.

        The highest attempt wins, and of equal attempts the first to arrive.
        """
        now = time.time()
        winners = []
        with self._transaction() as database:
            for claim in claims:
                until = now + (_KEY_LIFE_S if claim.is_lasting else _REQUEST_LIFE_S)
                row = (claim.digest, claim.node_id, claim.attempt, until)
                winners.append(database.execute(_PUT, row).fetchone())
        return winners

    def look_up(self, digests: Sequence[bytes]) -> list[tuple[bytes, str, int]]:
        """Return the digest, the node's id and the attempt of each of these that is stored."""
        marks = ",".join("?" * len(digests))
        with self._transaction() as database:
            query = f"SELECT digest, node, attempt FROM claims WHERE digest IN ({marks})"
            return database.execute(query, digests).fetchall()

    def list_recent(self, after: bytes, within_s: float) -> list[Claim]:
        """Return the next page of requests' claims, and of lasting ones made within that time."""
        values = {
            "after": after,
            "within_s": within_s,
            "now": time.time(),
            "request_life": _REQUEST_LIFE_S,
            "key_life": _KEY_LIFE_S,
        }
        with self._transaction() as database:
            rows = database.execute(_LIST, values).fetchall()
        return [Claim(digest, node, attempt, bool(lasts)) for digest, node, attempt, lasts in rows]

    def note_refusal(self, claim: Claim) -> None:
        """Try to record that this node has refused that attempt, as a claim that names no node."""
        refusal = Claim(_digest_of_refusal(claim), "", attempt=0, is_lasting=claim.is_lasting)
        with contextlib.suppress(Unavailable):
            self.put([refusal])

    def has_refused(self, claim: Claim) -> bool:
        """Return whether this node has refused that attempt, or False if the database fails."""
        with contextlib.suppress(Unavailable):
            return bool(self.look_up([_digest_of_refusal(claim)]))
        return False

    def expire(self) -> None:
        """Try to delete the claims whose time has passed."""
        with contextlib.suppress(Unavailable), self._transaction() as database:
            database.execute("DELETE FROM claims WHERE until < ?", (time.time(),))
