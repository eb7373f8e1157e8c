"""The policy for a coordinator's connection.

One such connection carries the calls of many clients, each with a preface before its request, and
the coordinator's own requests, which have none.
"""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from dsec.dsecd.cluster.claims import Claim, Claims
from dsec.dsecd.cluster.services import Services
from dsec.dsecd.core.call import Failed, ReplyRoute
from dsec.dsecd.core.usage import Caller, Headroom
from dsec.dsecd.node import Node
from dsec.dsecd.server.connection import Connection
from dsec.dsecd.server.limits import Allowance
from dsec.dsecd.server.requests import Request
from dsec.dsecd.server.resumable_call import Answer, ResumableCall
from dsec.dsecd.server.resumable_calls import ResumableCalls, is_refused_create
from libdsec import wire
from libdsec.errors import Unavailable


class Preface(NamedTuple):
    """What a coordinator says about a client's request, in the frame before it."""

    caller: Caller
    claim: Claim | None
    """The record that a create has been placed on this node."""

    @classmethod
    def from_wire(cls, body: list[Any]) -> "Preface":
        project, headroom, may_refuse, claim, *_ = body
        caller = Caller(project, Headroom.from_wire(headroom), may_refuse)
        return cls(caller, Claim.from_wire(claim) if claim else None)


class CoordinatorPolicy:
    """Hands clients' requests to `ResumableCalls`, where they outlive the connection.

    A relayed call stays open after its reply, until the coordinator acknowledges that it has passed
    the reply on. Each connection has its own instance.
    """

    peer = "coordinator"
    max_backlog_bytes = math.inf

    def __init__(
        self,
        node: Node,
        services: Services,
        calls: ResumableCalls,
        claims: Claims,
        allowances: Mapping[str, Allowance],
    ) -> None:
        self.hello: dict[str, object] = {"node": node.host.node_id}
        self._node = node
        self._services = services
        self._calls = calls
        self._claims = claims
        self._allowances = allowances
        self._next_preface: Preface | None = None

    def on_request(
        self, connection: Connection[ResumableCall], number: int, request: Request
    ) -> None:
        route = connection.route(number)
        preface = self._next_preface
        self._next_preface = None
        if preface is None:
            self._node.nursery.start_soon(self._answer_coordinator, route, request)
            return
        claim = preface.claim

        async def note_any_refusal(call: ResumableCall) -> None:
            if claim and call.caller.may_refuse and is_refused_create(call):
                self._claims.note_refusal(claim)

        allowance = self._allowances[preface.caller.project]
        was_refused = claim is not None and self._claims.has_refused(claim)
        begun = self._calls.begin(
            route, request, preface.caller, allowance, note_any_refusal, was_refused=was_refused
        )
        if isinstance(begun, Answer):
            connection.undos.keep(number, begun.undo)
        else:
            connection.add(begun)

    def on_frame(
        self, connection: Connection[ResumableCall], kind: int, number: int, body: Any
    ) -> None:
        if kind == wire.PREFACE:
            self._take_preface(Preface.from_wire(body))
        elif kind == wire.ACK:
            for acknowledged in body:
                self._acknowledge(connection, acknowledged)
        elif call := connection.find(number):
            if kind == wire.DROP:
                self._lose_client(call, may_return=bool(body))
            else:
                self._calls.deliver(call, kind, body)

    def on_close(self, connection: Connection[ResumableCall]) -> None:
        """Leave the calls running, so that their clients can resume them on another connection."""
        for call in connection.open_calls():
            self._calls.detach(call)

    def _take_preface(self, preface: Preface) -> None:
        self._next_preface = preface
        if preface.claim:
            with contextlib.suppress(Unavailable):  # The claim's home node has it too.
                self._claims.put([preface.claim])

    def _acknowledge(self, connection: Connection[ResumableCall], number: int) -> None:
        if (call := connection.find(number)) and call.answer:
            self._calls.close(call, delivered=True)
        connection.remove(number)

    def _lose_client(self, call: ResumableCall, *, may_return: bool) -> None:
        if may_return:
            self._calls.detach(call)
        else:
            self._calls.abandon(call)

    async def _answer_coordinator(self, route: ReplyRoute, request: Request) -> None:
        """Serve one of the coordinator's own requests. These have no streams and no limits."""
        try:
            reply = await self._services.serve(request.operation, request.id, request.arguments)
            route.send(wire.REPLY, reply)
        except Exception as error:
            route.send(wire.ERROR, Failed.of(error, request.operation).body)
