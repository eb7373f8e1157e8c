"""Has nodes remember where a create went, so that a repeat or a replay finds it.

A claim goes first to a witness, the node that follows its digest in the ring, which settles a
race. Then it goes to more nodes, until it has its number of copies. A search asks every node that
is up. If it finds nothing, that is final only if too few nodes are down to have all the copies.
`sole_holders` covers the claims that were made while too few nodes were up for that number.
"""

import bisect
import functools
import hashlib
from collections.abc import Callable
from typing import Any

import msgpack
import trio

from dsec.cluster.peer import Writes
from dsec.cluster.sole_holders import SoleHolders
from dsec.cluster.upstream import NodeLost, Upstream
from dsec.cluster.watcher import Member, Watcher
from libdsec.errors import DSecError, Unavailable

Claim = tuple[bytes, str, int, bool]
"""A digest, a node's id, which try it is, and whether it is to last."""
Standing = tuple[str, int]
"""A node's id, and a try."""
Fail = Callable[[DSecError], None]
Found = Callable[[Standing | None, DSecError | None], None]
"""Gets the latest claim found, and an error if nodes that are down may have a later one."""
_Answered = Callable[[Standing | None], None]

LASTING_COPIES = 8
"""Of a key's or a group's claim. A request's has two: one at its witness, and one at its node."""
_REQUEST_LIFE_S = 3600
_BATCH = 4096
_MOST_NAMED = 4
_LOST = "a node was lost while the request was being placed"


def digest_of(*parts: object) -> bytes:
    return hashlib.blake2s(msgpack.packb(parts, buf_size=256), digest_size=16).digest()


def _following(digest: bytes, members: list[Member], count: int) -> list[Member]:
    """That many of the members, which are sorted by id, from the digest's place in the ring on."""
    first = bisect.bisect(members, digest.hex(), key=lambda member: member.id)
    return [members[(first + step) % len(members)] for step in range(min(count, len(members)))]


class Claims:
    """What is asked goes out in batches, at `send`."""

    def __init__(self, watcher: Watcher, sole_holders: SoleHolders, writes: Writes) -> None:
        self._watcher, self._sole_holders = watcher, sole_holders
        self._writes = writes
        self._to_put: dict[Upstream, list[tuple[Claim, _Answered]]] = {}
        self._to_find: list[tuple[bytes, bool, Found]] = []

    def _put_at(self, member: Member, claim: Claim, then: _Answered) -> None:
        if member.upstream:
            self._to_put.setdefault(member.upstream, []).append((claim, then))
        else:
            then(None)

    def put(self, claim: Claim, then: Callable[[Standing], None], fail: Fail) -> None:
        """Call `then` with the claim that stands, once that has its copies."""

        def copy(stands: Standing | None) -> None:
            if not stands:
                fail(NodeLost(_LOST))
            elif claim[3]:
                self._copy_lasting((claim[0], *stands, True), then, fail)
            elif stands[0] != witness.id:  # The node gets its copy with the request.
                then(stands)
            elif others:
                self._copy_to(others, (claim[0], *stands, False), then, fail)
            else:
                self._sole_holders.note_later([witness])
                then(stands)

        if not self._watcher.up:
            fail(NodeLost(_LOST))
            return
        witness, *others = _following(claim[0], self._watcher.up, 2)
        self._put_at(witness, claim, copy)

    async def put_all(self, claims: list[Claim]) -> None:
        """Return once each has its copies, or raise the first failure."""
        send, outcomes = trio.open_memory_channel[object](len(claims))
        for claim in claims:
            self.put(claim, send.send_nowait, send.send_nowait)
        self._writes.flush()
        for _ in claims:
            if isinstance(outcome := await outcomes.receive(), DSecError):
                raise outcome

    def _copy_lasting(self, claim: Claim, then: Callable[[Standing], None], fail: Fail) -> None:
        holders = _following(claim[0], self._watcher.claim_holders, LASTING_COPIES)
        copy = functools.partial(self._copy_to, holders, claim, then, fail)
        if not holders:
            fail(NodeLost(_LOST))
        elif len(holders) == LASTING_COPIES:
            copy()
        else:
            self._sole_holders.note(holders, copy, fail)

    def _copy_to(
        self, holders: list[Member], claim: Claim, then: Callable[[Standing], None], fail: Fail
    ) -> None:
        has_copy: list[bool] = []

        def hear(stands: Standing | None) -> None:
            has_copy.append(stands is not None)
            if len(has_copy) < len(holders):
                return
            if all(has_copy):
                then((claim[1], claim[2]))
            else:
                fail(NodeLost(_LOST))

        for holder in holders:
            self._put_at(holder, claim, hear)

    def find(self, digest: bytes, then: Found, *, is_lasting: bool) -> None:
        self._to_find.append((digest, is_lasting, then))

    def _doubt(self, silent: list[Member], *, is_lasting: bool) -> DSecError | None:
        """An error if the nodes that did not answer a search may have all copies of a claim."""
        if is_lasting:
            has_copies = sum(not each.is_overflow for each in silent) >= LASTING_COPIES
            # The first release made only two copies.
            has_copies |= sum(each.may_return_soon for each in silent) >= 2
        else:
            oldest = trio.current_time() - _REQUEST_LIFE_S
            has_copies = sum(bool(x.upstream) or x.down_since > oldest for x in silent) >= 2
        if not has_copies and not self._sole_holders.are_among(silent):
            return None
        names = ", ".join(each.record["name"] for each in silent[:_MOST_NAMED])
        message = (
            f"this may have been done already, and the {len(silent)} nodes that would know cannot "
            f"be reached ({names}); `dsecctl cluster forget` removes one that is down for good"
        )
        if any(each.upstream or each.may_return_soon for each in silent):
            return NodeLost(message)
        return Unavailable(message)

    def _search(self, asked: list[tuple[bytes, bool, Found]]) -> None:
        found: dict[bytes, Standing] = {}
        answered: set[str] = set()
        up = self._watcher.up
        left = len(up)

        def finish() -> None:
            silent = [x for x in self._watcher.members.values() if x.id not in answered]
            doubts = {each: self._doubt(silent, is_lasting=each) for each in (False, True)}
            for digest, is_lasting, then in asked:
                then(found.get(digest), doubts[is_lasting])

        def hear(member: Member, rows: list[tuple[bytes, str, int]] | None) -> None:
            nonlocal left
            if rows is not None:
                answered.add(member.id)
            for digest, node_id, attempt in rows or ():
                if attempt > found.get(digest, ("", -1))[1]:
                    found[digest] = (node_id, attempt)
            left -= 1
            if not left:
                finish()

        if not up:
            finish()
        for member in up:
            assert member.upstream
            digests = {"digests": [each[0] for each in asked]}
            _ask(member.upstream, "look", digests, functools.partial(hear, member))

    def send(self) -> None:
        while self._to_put or self._to_find:
            to_put, self._to_put = self._to_put, {}
            for upstream, asked in to_put.items():
                for at in range(0, len(asked), _BATCH):
                    batch = asked[at : at + _BATCH]
                    claims = {"claims": [claim for claim, _ in batch]}
                    _ask(upstream, "claim", claims, functools.partial(_hand_out, batch))
            while batch_to_find := self._to_find[:_BATCH]:
                del self._to_find[:_BATCH]
                self._search(batch_to_find)


def _ask(upstream: Upstream, service: str, arguments: object, then: Callable[[Any], None]) -> None:
    if upstream.peer.is_open:
        upstream.ask(service, arguments, then)
    else:
        then(None)


def _hand_out(batch: list[tuple[Claim, _Answered]], answers: list[Standing] | None) -> None:
    for number, (_, then) in enumerate(batch):
        then(answers[number] if answers else None)
