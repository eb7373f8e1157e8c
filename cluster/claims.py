"""Has the nodes remember where each create went, so that a repeat or a replay finds it.

A claim is an idempotency record. It maps the digest of a request's id, a key or a group to the
node that was chosen for it. Nodes store the claims, so a create writes nothing to etcd.

The nodes that are up form a hash ring, in the order of their ids. A claim goes first to its home
node, which is the one that follows its digest on the ring. The home node decides a race: the
highest attempt wins, and of equal attempts the first to arrive. The winning claim is then copied
to more nodes.

A search asks every node that is up. If it finds nothing, that is final only if too few nodes are
down to have all the copies. `sole_holders` covers the claims that were made while too few nodes
were up for the usual number of copies.
"""

import bisect
import functools
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import msgpack
import trio

from dsec.cluster.peer import WriteBatcher
from dsec.cluster.sole_holders import SoleHolders
from dsec.cluster.upstream import NodeLost, Upstream
from dsec.cluster.watcher import WatchedNode, Watcher
from libdsec.errors import DSecError, Unavailable

LASTING_COPIES = 8
"""How many nodes keep a lasting claim. Two keep any other: its home node and the chosen node."""
_REQUEST_CLAIM_LIFE_S = 3600
_BATCH_SIZE = 4096
_MAX_NODES_IN_A_MESSAGE = 4
_LOST = "a node was lost while the request was being placed"


class Claim(NamedTuple):
    """The record that a request, a key or a group went to a node. It is sent as an array."""

    digest: bytes
    node_id: str
    attempt: int
    """It starts at 0, and rises whenever a node refuses or has been forgotten."""
    is_lasting: bool
    """True for a key or a group, whose claim is kept for 90 days. A request's lasts an hour."""


OnWinner = Callable[[Claim], None]
OnFailure = Callable[[DSecError], None]
OnSearch = Callable[[Claim | None, DSecError | None], None]
"""Gets the latest claim found, and an error if nodes that are down may have a later one."""
_OnAnswer = Callable[[tuple[str, int] | None], None]
"""Gets the node id and the attempt that win at one node, or None if that node did not answer."""


class _Search(NamedTuple):
    digest: bytes
    is_lasting: bool
    on_result: OnSearch


def digest_of(*parts: object) -> bytes:
    """Return the 16 bytes that stand for these values in a claim or a receipt."""
    return hashlib.blake2s(msgpack.packb(parts, buf_size=256), digest_size=16).digest()


def _successors(digest: bytes, ring: list[WatchedNode], count: int) -> list[WatchedNode]:
    """Return up to `count` nodes that follow the digest on a ring, which is sorted by id."""
    first = bisect.bisect(ring, digest.hex(), key=lambda node: node.id)
    return [ring[(first + step) % len(ring)] for step in range(min(count, len(ring)))]


class Claims:
    """Puts claims on the nodes, and searches for them, on behalf of one worker.

    Both only queue their questions. `send` sends them in batches, before the worker's next write.
    """

    def __init__(self, watcher: Watcher, sole_holders: SoleHolders, writes: WriteBatcher) -> None:
        self._watcher = watcher
        self._sole_holders = sole_holders
        self._writes = writes
        self._queued_puts: dict[Upstream, list[tuple[Claim, _OnAnswer]]] = {}
        self._queued_searches: list[_Search] = []

    def put(self, claim: Claim, on_winner: OnWinner, on_failure: OnFailure) -> None:
        """Store a claim, and call `on_winner` with the claim that wins, once it has its copies."""

        def on_home_answer(answer: tuple[str, int] | None) -> None:
            if not answer:
                on_failure(NodeLost(_LOST))
                return
            node_id, attempt = answer
            winner = claim
            if node_id != claim.node_id or attempt != claim.attempt:
                winner = claim._replace(node_id=node_id, attempt=attempt)
            if claim.is_lasting:
                self._copy_lasting(winner, on_winner, on_failure)
            elif node_id != home.id:  # The chosen node gets the second copy, with the request.
                on_winner(winner)
            elif others:
                self._copy_to(others, winner, on_winner, on_failure)
            else:
                self._sole_holders.record_soon([home])
                on_winner(winner)

        if not self._watcher.up:
            on_failure(NodeLost(_LOST))
            return
        home, *others = _successors(claim.digest, self._watcher.up, 2)
        self._put_at(home, claim, on_home_answer)

    async def put_all(self, claims: list[Claim]) -> None:
        """Store the claims, and return once each has its copies. Raise the first failure."""
        sender, outcomes = trio.open_memory_channel[object](len(claims))
        for claim in claims:
            self.put(claim, sender.send_nowait, sender.send_nowait)
        self._writes.flush()
        for _ in claims:
            outcome = await outcomes.receive()
            if isinstance(outcome, DSecError):
                raise outcome

    def _put_at(self, node: WatchedNode, claim: Claim, on_answer: _OnAnswer) -> None:
        if node.upstream:
            self._queued_puts.setdefault(node.upstream, []).append((claim, on_answer))
        else:
            on_answer(None)

    def _copy_lasting(self, claim: Claim, on_winner: OnWinner, on_failure: OnFailure) -> None:
        holders = _successors(claim.digest, self._watcher.claim_holders, LASTING_COPIES)
        copy = functools.partial(self._copy_to, holders, claim, on_winner, on_failure)
        if not holders:
            on_failure(NodeLost(_LOST))
        elif len(holders) == LASTING_COPIES:
            copy()
        else:
            self._sole_holders.record(holders, copy, on_failure)

    def _copy_to(
        self, holders: list[WatchedNode], claim: Claim, on_winner: OnWinner, on_failure: OnFailure
    ) -> None:
        has_copy: list[bool] = []

        def on_answer(answer: tuple[str, int] | None) -> None:
            has_copy.append(answer is not None)
            if len(has_copy) < len(holders):
                return
            if all(has_copy):
                on_winner(claim)
            else:
                on_failure(NodeLost(_LOST))

        for holder in holders:
            self._put_at(holder, claim, on_answer)

    def find(self, digest: bytes, on_result: OnSearch, *, is_lasting: bool) -> None:
        """Ask every node that is up for the digest's claim, and call `on_result`."""
        self._queued_searches.append(_Search(digest, is_lasting, on_result))

    def _search_error(self, silent: list[WatchedNode], *, is_lasting: bool) -> DSecError | None:
        """Return an error if the nodes that did not answer may have all the copies of a claim."""
        if is_lasting:
            holders = sum(not node.is_overflow for node in silent)
            just_lost = sum(node.may_return_soon for node in silent)
            # A lasting claim that the first release made has only two copies.
            may_have_all = holders >= LASTING_COPIES or just_lost >= 2
        else:
            oldest = trio.current_time() - _REQUEST_CLAIM_LIFE_S
            holders = sum(bool(node.upstream) or node.down_since > oldest for node in silent)
            may_have_all = holders >= 2
        if not may_have_all and not self._sole_holders.are_among(silent):
            return None
        names = ", ".join(node.record["name"] for node in silent[:_MAX_NODES_IN_A_MESSAGE])
        message = (
            f"this may have been done already, and the {len(silent)} nodes that would know cannot "
            f"be reached ({names}); `dsecctl cluster forget` removes one that is down for good"
        )
        if any(node.upstream or node.may_return_soon for node in silent):
            return NodeLost(message)
        return Unavailable(message)

    def _send_searches(self, searches: list[_Search]) -> None:
        latest: dict[bytes, tuple[str, int]] = {}
        answered: set[str] = set()
        up = self._watcher.up
        pending = len(up)

        def finish() -> None:
            silent = [node for node in self._watcher.nodes.values() if node.id not in answered]
            lasting_error = self._search_error(silent, is_lasting=True)
            request_error = self._search_error(silent, is_lasting=False)
            for digest, is_lasting, on_result in searches:
                claim = None
                if digest in latest:
                    node_id, attempt = latest[digest]
                    claim = Claim(digest, node_id, attempt, is_lasting)
                on_result(claim, lasting_error if is_lasting else request_error)

        def on_rows(node: WatchedNode, rows: list[tuple[bytes, str, int]] | None) -> None:
            nonlocal pending
            if rows is not None:
                answered.add(node.id)
                for digest, node_id, attempt in rows:
                    if digest not in latest or attempt > latest[digest][1]:
                        latest[digest] = (node_id, attempt)
            pending -= 1
            if not pending:
                finish()

        if not up:
            finish()
        arguments = {"digests": [search.digest for search in searches]}
        for node in up:
            assert node.upstream
            _ask(node.upstream, "look", arguments, functools.partial(on_rows, node))

    def send(self) -> None:
        """Send all that is queued, and whatever the callbacks of failed questions queue in turn."""
        while self._queued_puts or self._queued_searches:
            queued_puts = self._queued_puts
            self._queued_puts = {}
            for upstream, puts in queued_puts.items():
                for start in range(0, len(puts), _BATCH_SIZE):
                    batch = puts[start : start + _BATCH_SIZE]
                    arguments = {"claims": [claim for claim, _ in batch]}
                    _ask(upstream, "claim", arguments, functools.partial(_deliver_answers, batch))
            while searches := self._queued_searches[:_BATCH_SIZE]:
                del self._queued_searches[:_BATCH_SIZE]
                self._send_searches(searches)


def _ask(
    upstream: Upstream, service: str, arguments: object, on_reply: Callable[[Any], None]
) -> None:
    if upstream.peer.is_open:
        upstream.ask(service, arguments, on_reply)
    else:
        on_reply(None)


def _deliver_answers(
    batch: list[tuple[Claim, _OnAnswer]], answers: list[tuple[str, int]] | None
) -> None:
    for index, (_, on_answer) in enumerate(batch):
        on_answer(answers[index] if answers else None)
