"""Runs one request: calls its handler, sends the reply or the error, and records the metrics."""

import math
import time
from typing import Any, NamedTuple

import trio

from dsec.dsecd.core.call import ClientCall, Failed, Outcome
from dsec.dsecd.node import Node
from dsec.dsecd.server import dispatch
from dsec.dsecd.server.limits import Allowance
from libdsec import wire
from libdsec.errors import CANCELLED, Unavailable, error_to_wire
from libdsec.protocol.operations import NODE_OPERATIONS

_REDIRECTED = "redirected"


class Request(NamedTuple):
    """The content of a REQUEST frame."""

    operation: str
    id: bytes
    arguments: dict[str, Any]
    resumed: list[int] | None
    """How much of each stream got through before, if the request is a repeat."""
    size: int
    """The frame's length, which counts against an allowance."""

    @classmethod
    def from_wire(cls, body: object, size: int) -> "Request":
        operation, request_id, arguments, resumed = wire.split_request(body)
        return cls(operation, request_id, arguments, resumed, size)


async def run(
    node: Node, call: ClientCall, request: Request, serve: dispatch.Server, allowance: Allowance
) -> Outcome:
    """Have `serve` answer the request, and send its outcome to the client.

    The caller has taken the request's share of the allowance. It is given back here.
    """
    started = time.monotonic()
    outcome_name = "client_gone"
    try:
        outcome = await _work(node, call, request, serve)
        outcome_name = outcome.name
        await call.send_outcome(outcome)
        return outcome
    finally:
        allowance.give_back(request.size)
        operation = request.operation if request.operation in NODE_OPERATIONS else "unknown"
        if outcome_name != _REDIRECTED:
            node.host.metrics.request(operation, outcome_name, time.monotonic() - started)


async def _work(node: Node, call: ClientCall, request: Request, serve: dispatch.Server) -> Outcome:
    try:
        with call.scope:
            await call.wait_to_start()
            reply = await serve(node, call, request.operation, request.arguments)
            if call.undo and trio.current_effective_deadline() == -math.inf:
                call.undo.run()  # The handler finished before it noticed the cancellation.
                await trio.lowlevel.checkpoint()
            call.undo_of_reply = call.undo
            return _outcome(call, "ok", wire.REPLY, reply)
        body = CANCELLED
    except Exception as error:
        body = Failed.of(error, request.operation).body
    return _failure(call, call.translate_error(body))


def _failure(call: ClientCall, body: dict[str, Any]) -> Outcome:
    name = "cancelled" if body is CANCELLED else _REDIRECTED if "shard" in body else body["type"]
    try:
        return _outcome(call, name, wire.ERROR, body)
    except wire.ProtocolError as error:
        body = error_to_wire(Unavailable(f"cannot send an error: {error}"))
        return _outcome(call, body["type"], wire.ERROR, body)


def _outcome(call: ClientCall, name: str, kind: int, body: object) -> Outcome:
    return Outcome(name, kind, body, wire.encode(kind, call.route.number, body))
