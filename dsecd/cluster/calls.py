"""The calls that coordinators have passed on. Each is done once, through however many it comes."""

import math
import time
from collections import Counter, OrderedDict, defaultdict
from typing import Any

import trio

from dsec.dsecd.api import OPERATIONS, repeats
from dsec.dsecd.api.registry import Arguments
from dsec.dsecd.cluster import scope
from dsec.dsecd.cluster.claims import Claim, Claims
from dsec.dsecd.cluster.relayed_call import Answer, RelayedCall, Seat
from dsec.dsecd.core.budget import Unread
from dsec.dsecd.core.call import Failed
from dsec.dsecd.core.usage import Caller
from dsec.dsecd.node import Node
from dsec.dsecd.server.connection import MAX_CALLS, MAX_REQUEST_BYTES
from libdsec import wire
from libdsec.errors import (
    CANCELLED,
    NODE_IS_FULL,
    AlreadyExists,
    NoCapacity,
    Unavailable,
    again,
    error_to_wire,
)

GRACE_S = 120
"""How long a call waits for its client, once its coordinator has gone."""
_CONNECTION_GRACE_S = 3600  # no client repeats the call that holds a port open
_MOST_ANSWERS, _MOST_ANSWER_BYTES = 32768, 128 << 20
_MOST_IDS, _ID_LIFE_S = 1 << 18, 900
# They change nothing, and their output may differ from one try to the next.
_STARTED_ANEW = frozenset(
    (
        "fncall",
        "list",
        "list_images",
        "list_rollouts",
        "processes",
        "trajectory",
    )
) | {"model_calls", "next_model_call", "wait_rollout", "screenshot", "read_console"}
_REFUSALS = ("NoCapacity", "Unsupported")
_DROPPED = error_to_wire(Unavailable("the call was ended when its client was lost"))
_FORGOTTEN = error_to_wire(Unavailable("the call has been done, and its answer is no longer kept"))

_Key = tuple[str, bytes]


class _Past:
    """Recent answers, and for longer the ids alone, so that a late repeat is not done again."""

    def __init__(self) -> None:
        self._answers: OrderedDict[_Key, tuple[float, int, Answer]] = OrderedDict()
        self._bytes = 0
        self._ids, self._older_ids, self._turned_at = set[int](), set[int](), time.monotonic()

    def add(self, key: _Key, answer: Answer, size: int) -> None:
        self.forget(key)
        self._answers[key] = (time.monotonic() + GRACE_S, size, answer)
        self._bytes += size
        self._ids.add(hash(key))
        self.tidy()

    def forget(self, key: _Key) -> None:
        self._bytes -= self._answers.pop(key, (0, 0))[1]

    def answer(self, key: _Key) -> Answer | None:
        return self._answers[key][2] if key in self._answers else None

    def __contains__(self, key: _Key) -> bool:
        return hash(key) in self._ids or hash(key) in self._older_ids

    def tidy(self) -> None:
        now = time.monotonic()
        while self._answers:
            key = next(iter(self._answers))
            is_crowded = len(self._answers) > _MOST_ANSWERS or self._bytes > _MOST_ANSWER_BYTES
            if self._answers[key][0] > now and not is_crowded:
                break
            self.forget(key)
        if len(self._ids) >= _MOST_IDS or now > self._turned_at + _ID_LIFE_S:
            self._ids, self._older_ids, self._turned_at = set(), self._ids, now


class Calls:
    def __init__(self, node: Node, claims: Claims) -> None:
        self._node, self.claims = node, claims
        self._open: dict[_Key, RelayedCall] = {}
        """Those that run, or whose answer no coordinator has acknowledged."""
        self._unseated: set[RelayedCall] = set()
        self._past = _Past()
        self._counts, self._bytes = Counter[str](), Counter[str]()
        self._unread = defaultdict[str, Unread](Unread)

    def begin(
        self, seat: Seat, caller: Caller, body: object, claim: Claim | None
    ) -> RelayedCall | Answer:
        """Gives the call that now has the seat, or the answer that has been sent to it."""
        operation, request_id, arguments, resumed = wire.split_request(body)
        key, offsets = (caller.project, request_id), resumed or [0, 0, 0]
        call, answer = self._open.get(key), self._past.answer(key)
        if (known := call or answer) and known.operation != operation:
            return _refuse(seat, error_to_wire(AlreadyExists("another request has had this id")))
        if not (resumed and operation in _STARTED_ANEW):
            if call and resumed and call.can_go_on_from(resumed):
                if call.seat and not call.answer:
                    message = again("the call has been taken up through another coordinator")
                    call.seat.stream.send(wire.encode(wire.ERROR, call.seat.number, message))
                self._unseated.discard(call)
                call.move_to(seat, resumed)
                return call
            if answer and answer.has(offsets):
                answer.send(seat, offsets)
                return answer
            if call or key in self._past:  # or it is an earlier try, which has come late
                return _refuse(seat, _FORGOTTEN)
        size = wire.weigh(arguments) if self._counts[caller.project] else 0
        if (
            self._counts[caller.project] >= 4 * MAX_CALLS
            or self._bytes[caller.project] + size > MAX_REQUEST_BYTES
        ):
            return _refuse(seat, again("the project has too much in flight here"))
        if claim and self.claims.has_refused(claim):  # The create may have gone on from here.
            return _refuse(seat, error_to_wire(NoCapacity(NODE_IS_FULL)))
        if call:
            self.drop(call)
        if operation == "give_up" and isinstance(unwanted := arguments.get("request"), bytes):
            self.drop(self._open.get((caller.project, unwanted)))
        new = self._open[key] = RelayedCall(seat, request_id, resumed, caller, operation)
        new.unread = self._unread[caller.project]
        self._counts[caller.project] += 1
        self._bytes[caller.project] += size
        self._node.nursery.start_soon(self._run, new, arguments, size, call, claim, name=operation)
        return new

    async def _work(
        self, call: RelayedCall, arguments: Arguments, earlier: RelayedCall | None
    ) -> tuple[int, Any]:
        try:
            with call.scope:
                if earlier:
                    await earlier.ended.wait()
                reply = await scope.serve(self._node, call, call.operation, arguments)
                if call.undo and call.scope.cancel_called:
                    call.undo.run()
                    await trio.lowlevel.checkpoint()
                call.end(wire.REPLY, reply)
                return wire.REPLY, reply
            body = _DROPPED if call.is_dropped else CANCELLED
        except Exception as error:
            body = Failed.of(error, call.operation).body
        if body.get("reason") == "moved":
            body = again(body["message"])
        try:
            call.end(wire.ERROR, body)
        except wire.ProtocolError as error:
            call.end(
                wire.ERROR, body := error_to_wire(Unavailable(f"cannot send an error: {error}"))
            )
        return wire.ERROR, body

    async def _run(
        self,
        call: RelayedCall,
        arguments: Arguments,
        size: int,
        earlier: RelayedCall | None,
        claim: Claim | None,
    ) -> None:
        started, project = time.monotonic(), call.caller.project
        try:
            kind, body = await self._work(call, arguments, earlier)
        finally:
            self._counts[project] -= 1
            self._bytes[project] -= size
            call.ended.set()
        outcome = "ok" if kind == wire.REPLY else "cancelled" if body is CANCELLED else body["type"]
        known = call.operation if call.operation in OPERATIONS else "unknown"
        self._node.host.metrics.request(known, outcome, time.monotonic() - started)
        is_refusal = outcome in _REFUSALS and call.operation in (
            "create",
            "restore",
            "start_rollout",
        )
        if is_refusal and claim and call.caller.may_refuse:
            self.claims.note_refusal(claim)
        if is_refusal or (kind == wire.ERROR and "again" in body):
            self.close(call, delivered=False, is_done=False)
        elif call.is_dropped:
            self.close(call, delivered=False)

    def close(self, call: RelayedCall, *, delivered: bool, is_done: bool = True) -> None:
        """Of one that has its answer. Unless it `is_done`, it may be tried here again."""
        repeats.release_handles(call, call.operation, was_sent=delivered)
        self._unseated.discard(call)
        if self._open.get(key := (call.caller.project, call.request_id)) is call:
            del self._open[key]
            if is_done and call.answer and call.operation not in _STARTED_ANEW:
                self._past.add(key, call.answer, call.answer_bytes)

    def drop(self, call: RelayedCall | None) -> None:
        """Its client has gone."""
        if call:
            call.is_dropped = True
            call.scope.cancel()
            if call.ended.is_set():
                self.close(call, delivered=False)

    def unseat(self, call: RelayedCall) -> None:
        grace_s = _CONNECTION_GRACE_S if call.operation == "connect" else GRACE_S
        call.seat, call.given_up_at = None, time.monotonic() + grace_s
        self._unseated.add(call)

    async def keep_tidy(self) -> None:
        while True:
            await trio.sleep(5)
            for call in [each for each in self._unseated if each.given_up_at < time.monotonic()]:
                call.given_up_at = math.inf
                self.drop(call)
            self._past.tidy()
            self.claims.tidy()


def _refuse(seat: Seat, body: dict[str, Any]) -> Answer:
    (answer := Answer("", wire.ERROR, body, (0, 0), (b"", b""), None)).send(seat, [0, 0, 0])
    return answer
