"""Has nodes remember where a create went, so that a repeat or a replay finds it.

A claim goes first to a witness, the node that follows its digest in the ring, which settles a
race. The chosen node keeps it too. A search asks every node that is up, so it finds the claim if
either of the two is, however the cluster has changed.
"""

import bisect
import functools
import hashlib
from collections.abc import Callable

import msgpack

from dsec.cluster.upstream import Upstream
from dsec.cluster.watcher import Member, Watcher

Claim = tuple[bytes, str, int, bool]
"""A digest, a node's id, which try it is, and whether it is to last."""
Standing = tuple[str, int]
"""A node's id, and a try."""
Then = Callable[[Standing | None], None]

_BATCH = 4096


def digest_of(*parts: object) -> bytes:
    return hashlib.blake2s(msgpack.packb(parts, buf_size=256), digest_size=16).digest()


class Claims:
    """What is asked goes out in batches, at `send`."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._to_put: dict[Upstream, list[tuple[Claim, Then]]] = {}
        self._to_find: list[tuple[bytes, Then]] = []

    def _put_at(self, witness: Member, claim: Claim, then: Then) -> None:
        assert witness.upstream
        self._to_put.setdefault(witness.upstream, []).append((claim, then))

    def put(self, claim: Claim, then: Then) -> None:
        """`then` gets what stands, or None if a witness has failed."""
        if not (up := self._watcher.up):
            return then(None)
        at = bisect.bisect(self._watcher.ring, claim[0].hex()) % len(up)
        witness, second = up[at], up[(at + 1) % len(up)]
        if witness.id != claim[1] or second is witness:
            return self._put_at(witness, claim, then)

        def tell_another(stands: Standing | None) -> None:
            if stands and second.upstream:
                self._put_at(second, (claim[0], *stands, claim[3]), then)
            else:
                then(stands)

        return self._put_at(witness, claim, tell_another)

    @property
    def may_miss(self) -> bool:
        """Two nodes that have only just gone may be the two that have a claim."""
        members = self._watcher.members
        if len(members) - len(self._watcher.up) < 2:
            return False
        return sum(not x.upstream and x.may_return_soon for x in members.values()) >= 2

    def find(self, digest: bytes, then: Then) -> None:
        self._to_find.append((digest, then))

    def send(self) -> None:
        while self._to_put or self._to_find:
            to_put, self._to_put = self._to_put, {}
            for upstream, asked in to_put.items():
                for at in range(0, len(asked), _BATCH):
                    batch = asked[at : at + _BATCH]
                    then = functools.partial(_hand_out, batch)
                    claims = {"claims": [claim for claim, _ in batch]}
                    upstream.ask("claim", claims, then) if upstream.peer.is_open else then(None)
            while batch_to_find := self._to_find[:_BATCH]:
                del self._to_find[:_BATCH]
                _Search(batch_to_find, self._watcher.up)


def _hand_out(batch: list[tuple[Claim, Then]], answers: list[Standing] | None) -> None:
    for number, (_, then) in enumerate(batch):
        then(answers[number] if answers else None)


class _Search:
    def __init__(self, asked: list[tuple[bytes, Then]], members: list[Member]) -> None:
        self._asked, self._left = asked, len(members) + 1
        self._found: dict[bytes, Standing] = {}
        digests = {"digests": [digest for digest, _ in asked]}
        for member in members:
            assert member.upstream
            member.upstream.ask("look", digests, self._hear)
        self._hear(None)

    def _hear(self, rows: list[tuple[bytes, str, int]] | None) -> None:
        for digest, node_id, attempt in rows or ():
            if attempt > self._found.get(digest, ("", -1))[1]:
                self._found[digest] = (node_id, attempt)
        self._left -= 1
        if not self._left:
            for digest, then in self._asked:
                then(self._found.get(digest))
