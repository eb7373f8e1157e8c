"""The calls of clients that may lose their connection: those behind a coordinator, or behind ssh.

Such a client sends its request again on a new connection. The request is done once, however often
it comes: a repeat resumes the running call, or gets the saved answer.
"""

import math
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import trio

from dsec.dsecd.core.call import ReplyRoute
from dsec.dsecd.core.usage import Caller
from dsec.dsecd.handling import repeats
from dsec.dsecd.node import Node
from dsec.dsecd.server import dispatch, requests
from dsec.dsecd.server.limits import Allowance
from dsec.dsecd.server.requests import Request
from dsec.dsecd.server.resumable_call import Answer, ResumableCall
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
"""How long a call waits for its client, once its connection has gone."""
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


def is_refused_create(call: ResumableCall) -> bool:
    """Return whether a call has ended with an error after which it may be placed elsewhere."""
    entry = NODE_OPERATIONS.get(call.operation)
    if entry is None or entry.route is not Destination.PLACEMENT or call.answer is None:
        return False
    return call.answer.kind == wire.ERROR and call.answer.body["type"] in _REFUSALS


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


class ResumableCalls:
    """Starts, resumes and ends such calls, and has `serve` answer them.

    All coordinators' connections share one instance, and all remote clients' another.
    """

    def __init__(self, node: Node, serve: dispatch.Server) -> None:
        self._node = node
        self._serve = serve
        self._open: dict[_Key, ResumableCall] = {}
        """The calls that run, or whose answer is not known to have been passed on."""
        self._detached: set[ResumableCall] = set()
        self._history = _History()

    def begin(
        self,
        route: ReplyRoute,
        request: Request,
        caller: Caller,
        allowance: Allowance,
        on_answer: Callable[[ResumableCall], Awaitable[None]],
        *,
        was_refused: bool = False,
    ) -> ResumableCall | Answer:
        """Return the call that now has the route, or the answer that has been sent along it.

        A new call is passed to `on_answer` once it has sent its answer. A create that `was_refused`
        before may have gone to another node, and is refused again.
        """
        key = (caller.project, request.id)
        if handled := self._handle_repeat(route, request, key):
            return handled
        if not allowance.fits(request.size):
            return _refuse(route, again("the project or the client has too much in flight here"))
        if was_refused:
            return _refuse(route, error_to_wire(NoCapacity(NODE_IS_FULL)))
        if earlier := self._open.get(key):
            self.abandon(earlier)
        if request.operation == "give_up":
            self._abandon_by_id(caller.project, request.arguments.get("request"))
        allowance.take(request.size)
        earlier_ended = earlier.ended if earlier else None
        call = ResumableCall(route, request, caller, allowance.unread, earlier_ended)
        self._open[key] = call
        self._node.nursery.start_soon(
            self._run, call, request, allowance, on_answer, name=request.operation
        )
        return call

    def _handle_repeat(
        self, route: ReplyRoute, request: Request, key: _Key
    ) -> ResumableCall | Answer | None:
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
                moved_on = again("the call has been taken up on another connection")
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

    async def _run(
        self,
        call: ResumableCall,
        request: Request,
        allowance: Allowance,
        on_answer: Callable[[ResumableCall], Awaitable[None]],
    ) -> None:
        try:
            outcome = await requests.run(self._node, call, request, self._serve, allowance)
        finally:
            call.ended.set()
        if is_refused_create(call) or (outcome.kind == wire.ERROR and "again" in outcome.body):
            self.close(call, delivered=False, is_done=False)
        elif call.is_abandoned:
            self.close(call, delivered=False)
        await on_answer(call)

    def close(self, call: ResumableCall, *, delivered: bool, is_done: bool = True) -> None:
        """Release a call that has its answer. Unless it `is_done`, it may be tried here again."""
        repeats.release_handles(call, call.operation, was_sent=delivered)
        self._detached.discard(call)
        key = (call.caller.project, call.request_id)
        if self._open.get(key) is call:
            del self._open[key]
            if is_done and call.answer and not _is_restartable(call.operation):
                self._history.add(key, call.answer)

    def detach(self, call: ResumableCall) -> None:
        """Let a call that has lost its route run on for a while, since its client may come back."""
        grace_s = _PORT_GRACE_S if call.operation == "connect" else GRACE_S
        call.has_lost_route = True
        call.abandon_at = time.monotonic() + grace_s
        self._detached.add(call)

    def abandon(self, call: ResumableCall) -> None:
        """Cancel a call whose client will not come back."""
        call.is_abandoned = True
        call.scope.cancel()
        if call.ended.is_set():
            self.close(call, delivered=False)

    def deliver(self, call: ResumableCall, kind: int, body: Any) -> None:
        """Pass a DATA or CREDIT frame to a call. One client's mistake ends only that call."""
        try:
            if not call.answer:
                call.deliver(kind, body)
        except (wire.ProtocolError, TypeError):
            self.abandon(call)

    def _abandon_by_id(self, project: str, request_id: object) -> None:
        if isinstance(request_id, bytes) and (call := self._open.get((project, request_id))):
            self.abandon(call)

    async def keep_sweeping(self) -> None:
        """Abandon the calls whose grace has passed, and drop old answers, for ever."""
        while True:
            await trio.sleep(_SWEEP_INTERVAL_S)
            now = time.monotonic()
            for call in [each for each in self._detached if each.abandon_at < now]:
                call.abandon_at = math.inf
                self.abandon(call)
            self._history.expire()


def _refuse(route: ReplyRoute, error: dict[str, Any]) -> Answer:
    route.send(wire.ERROR, error)
    return Answer(operation="", kind=wire.ERROR, body=error, tails=(), undo=None, size=0)
