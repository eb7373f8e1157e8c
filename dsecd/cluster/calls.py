"""The calls that coordinators have relayed to this node.

A client that loses its coordinator sends its request again through another. The request is done
once, however often it comes: a repeat resumes the running call, or gets the saved answer.
"""

import math
import time
from collections import OrderedDict, defaultdict
from typing import Any, NamedTuple

import trio

from dsec.dsecd.cluster import scope
from dsec.dsecd.cluster.claims import Claim, Claims
from dsec.dsecd.cluster.relayed_call import Answer, RelayedCall
from dsec.dsecd.core.call import ReplyRoute
from dsec.dsecd.core.usage import Caller
from dsec.dsecd.handling import repeats
from dsec.dsecd.node import Node
from dsec.dsecd.server import requests
from dsec.dsecd.server.limits import Allowance
from dsec.dsecd.server.requests import Request
from libdsec import wire
from libdsec.errors import (
    NODE_IS_FULL,
    AlreadyExists,
    NoCapacity,
    Unavailable,
    again,
    error_to_wire,
)
from libdsec.protocol.entry import Destination
from libdsec.protocol.operations import NODE_OPERATIONS

GRACE_S = 120
"""How long a call waits for its client, once its coordinator has gone."""
_PORT_GRACE_S = 3600  # No client repeats the call that holds a port open.
_SWEEP_INTERVAL_S = 5
_MAX_ANSWERS = 32768
_MAX_ANSWER_BYTES = 128 << 20
_MAX_IDS = 1 << 18
_ID_LIFE_S = 900
_REFUSALS = ("NoCapacity", "Unsupported")
"""The errors after which a coordinator tries a create on another node."""
_FORGOTTEN = error_to_wire(Unavailable("the call has been done, and its answer is no longer kept"))

_Key = tuple[str, bytes]
"""A project, and a request's id."""


def _is_restartable(operation: str) -> bool:
    return operation in NODE_OPERATIONS and NODE_OPERATIONS[operation].restartable


def _is_placed(operation: str) -> bool:
    entry = NODE_OPERATIONS.get(operation)
    return entry is not None and entry.route is Destination.PLACEMENT


class _Saved(NamedTuple):
    answer: Answer
    until: float


class _History:
    """Keeps recent answers, and for longer the ids alone, so that a late repeat is not done again.

    The ids are in two generations, of which the older is dropped whole.
    """

    def __init__(self) -> None:
        self._answers: OrderedDict[_Key, _Saved] = OrderedDict()
        self._bytes = 0
        self._ids: set[int] = set()
        self._older_ids: set[int] = set()
        self._rotated_at = time.monotonic()

    def add(self, key: _Key, answer: Answer) -> None:
        self._forget_answer(key)
        self._answers[key] = _Saved(answer, until=time.monotonic() + GRACE_S)
        self._bytes += answer.size
        self._ids.add(hash(key))
        self.expire()

    def answer(self, key: _Key) -> Answer | None:
        saved = self._answers.get(key)
        return saved.answer if saved else None

    def __contains__(self, key: _Key) -> bool:
        return hash(key) in self._ids or hash(key) in self._older_ids

    def expire(self) -> None:
        """Drop the answers and ids that are too old, or too many."""
        now = time.monotonic()
        while self._answers:
            key = next(iter(self._answers))
            is_over_limit = len(self._answers) > _MAX_ANSWERS or self._bytes > _MAX_ANSWER_BYTES
            if self._answers[key].until > now and not is_over_limit:
                break
            self._forget_answer(key)
        if len(self._ids) >= _MAX_IDS or now > self._rotated_at + _ID_LIFE_S:
            self._older_ids = self._ids
            self._ids = set()
            self._rotated_at = now

    def _forget_answer(self, key: _Key) -> None:
        if saved := self._answers.pop(key, None):
            self._bytes -= saved.answer.size


class RelayedCalls:
    """Starts, resumes and ends relayed calls. All coordinators' connections share one instance."""

    def __init__(self, node: Node, claims: Claims) -> None:
        self._node = node
        self._claims = claims
        self._open: dict[_Key, RelayedCall] = {}
        """The calls that run, or whose answer no coordinator has acknowledged."""
        self._detached: set[RelayedCall] = set()
        self._history = _History()
        self._allowances = defaultdict[str, Allowance](Allowance.for_project)

    def begin(
        self, route: ReplyRoute, request: Request, caller: Caller, claim: Claim | None
    ) -> RelayedCall | Answer:
        """Return the call that now has the route, or the answer that has been sent along it."""
        key = (caller.project, request.id)
        if handled := self._handle_repeat(route, request, key):
            return handled
        allowance = self._allowances[caller.project]
        if not allowance.fits(request.size):
            return _refuse(route, again("the project has too much in flight here"))
        if claim and self._claims.has_refused(claim):  # The create may have gone to another node.
            return _refuse(route, error_to_wire(NoCapacity(NODE_IS_FULL)))
        if earlier := self._open.get(key):
            self.abandon(earlier)
        if request.operation == "give_up":
            self._abandon_by_id(caller.project, request.arguments.get("request"))
        allowance.take(request.size)
        earlier_ended = earlier.ended if earlier else None
        call = RelayedCall(route, request, caller, allowance.unread, earlier_ended)
        self._open[key] = call
        self._node.nursery.start_soon(self._run, call, request, claim, name=request.operation)
        return call

    def _handle_repeat(
        self, route: ReplyRoute, request: Request, key: _Key
    ) -> RelayedCall | Answer | None:
        """Resume, answer or refuse a request that has come before. Return None if it is to run."""
        call = self._open.get(key)
        answer = self._history.answer(key)
        known = call or answer
        if known and known.operation != request.operation:
            return _refuse(route, error_to_wire(AlreadyExists("another request has had this id")))
        if request.resumed and _is_restartable(request.operation):
            return None
        if call and request.resumed and call.can_resume_from(request.resumed):
            if not call.has_lost_route and not call.answer:
                moved_on = again("the call has been taken up through another coordinator")
                call.route.send(wire.ERROR, moved_on)
            self._detached.discard(call)
            call.resume(route, request.resumed)
            return call
        offsets = request.resumed or [0, 0, 0]
        if answer and answer.covers(offsets):
            answer.send(route, offsets)
            return answer
        if call or key in self._history:  # This may also be an earlier attempt that has come late.
            return _refuse(route, _FORGOTTEN)
        return None

    async def _run(self, call: RelayedCall, request: Request, claim: Claim | None) -> None:
        allowance = self._allowances[call.caller.project]
        try:
            outcome = await requests.run(self._node, call, request, scope.serve, allowance)
        finally:
            call.ended.set()
        is_create = _is_placed(call.operation)
        is_refusal = is_create and outcome.name in _REFUSALS
        if is_refusal and claim and call.caller.may_refuse:
            self._claims.note_refusal(claim)
        if is_refusal or (outcome.kind == wire.ERROR and "again" in outcome.body):
            self.close(call, delivered=False, is_done=False)
        elif call.is_abandoned:
            self.close(call, delivered=False)

    def close(self, call: RelayedCall, *, delivered: bool, is_done: bool = True) -> None:
        """Release a call that has its answer. Unless it `is_done`, it may be tried here again."""
        repeats.release_handles(call, call.operation, was_sent=delivered)
        self._detached.discard(call)
        key = (call.caller.project, call.request_id)
        if self._open.get(key) is call:
            del self._open[key]
            if is_done and call.answer and not _is_restartable(call.operation):
                self._history.add(key, call.answer)

    def detach(self, call: RelayedCall) -> None:
        """Let a call that has lost its route run on for a while, since its client may come back."""
        grace_s = _PORT_GRACE_S if call.operation == "connect" else GRACE_S
        call.has_lost_route = True
        call.abandon_at = time.monotonic() + grace_s
        self._detached.add(call)

    def abandon(self, call: RelayedCall) -> None:
        """Cancel a call whose client will not come back."""
        call.is_abandoned = True
        call.scope.cancel()
        if call.ended.is_set():
            self.close(call, delivered=False)

    def _abandon_by_id(self, project: str, request_id: object) -> None:
        if isinstance(request_id, bytes) and (call := self._open.get((project, request_id))):
            self.abandon(call)

    async def keep_sweeping(self) -> None:
        """Abandon the calls whose grace has passed, and drop old answers and claims, for ever."""
        while True:
            await trio.sleep(_SWEEP_INTERVAL_S)
            now = time.monotonic()
            for call in [each for each in self._detached if each.abandon_at < now]:
                call.abandon_at = math.inf
                self.abandon(call)
            self._history.expire()
            self._claims.expire()


def _refuse(route: ReplyRoute, error: dict[str, Any]) -> Answer:
    route.send(wire.ERROR, error)
    return Answer(operation="", kind=wire.ERROR, body=error, tails=(), undo=None, size=0)
