"""One client's connection: the handshake, and a task for each request."""

import logging
import math
import time
from dataclasses import dataclass
from typing import Any

import trio

from dsec.dsecd.api import OPERATIONS, repeats, steps
from dsec.dsecd.common.stream import ByteStream
from dsec.dsecd.core.budget import Unread
from dsec.dsecd.core.call import ClientCall, Failed
from dsec.dsecd.core.undos import Undo, Undos
from dsec.dsecd.node import Node
from libdsec import wire
from libdsec.errors import (
    CANCELLED,
    DSecError,
    InvalidArgument,
    NoCapacity,
    Unsupported,
    error_to_wire,
)

MAX_CALLS = 1 << 16
MAX_REQUEST_BYTES = 1 << 30
MAX_BACKLOG_BYTES = 64 << 20
GREETING_TIMEOUT_S = 10

log = logging.getLogger("dsec.connection")


def refuse(stream: ByteStream, error: DSecError, number: int = 0) -> None:
    """Call 0 stands for the connection itself."""
    stream.send(wire.encode(wire.ERROR, number, error_to_wire(error)))


@dataclass
class Allowance:
    """What a client may have in flight. Several connections can share one."""

    calls: int
    request_bytes: int
    backlog_bytes: int
    used_calls: int = 0
    used_bytes: int = 0


class Connection:
    def __init__(
        self,
        stream: ByteStream,
        node: Node,
        serve: steps.Server = steps.serve,
        allowance: Allowance | None = None,
    ) -> None:
        self._serve = serve
        self._stream = stream
        self._node = node
        self._calls: dict[int, ClientCall] = {}
        self._undos = Undos()
        self._allowance = allowance or Allowance(MAX_CALLS, MAX_REQUEST_BYTES, MAX_BACKLOG_BYTES)
        self._unread = Unread()
        self._greeted = False
        self._greeting = trio.move_on_after(GREETING_TIMEOUT_S)

    async def serve(self) -> None:
        """Returns when the client has gone, which cancels its calls."""
        async with trio.open_nursery() as nursery:
            try:
                await self._read(nursery)
            except wire.ProtocolError as error:
                log.warning("client dropped", extra={"cause": str(error)})
                refuse(self._stream, InvalidArgument(f"protocol error: {error}"))
            except Unsupported as error:
                refuse(self._stream, error)
            self._stream.close()
            nursery.cancel_scope.cancel()

    async def _read(self, nursery: trio.Nursery) -> None:
        reader = wire.FrameReader()
        with self._greeting:
            while data := await self._stream.receive():
                for frame in reader.feed(data):
                    self._dispatch(nursery, *frame)
                if self._stream.backlog > self._allowance.backlog_bytes:
                    raise wire.ProtocolError("it goes on asking, and reads no answers")
        if self._greeting.cancelled_caught:
            raise wire.ProtocolError(f"no HELLO came in {GREETING_TIMEOUT_S} s")

    def _dispatch(self, nursery: trio.Nursery, kind: int, number: int, body: Any) -> None:
        if not self._greeted:
            self._greet(kind, body)
        elif kind == wire.REQUEST:
            self._begin(nursery, number, body)
        elif kind not in (wire.CANCEL, wire.DATA, wire.CREDIT):
            raise wire.ProtocolError(f"frame kind {kind} is out of place")
        elif call := self._calls.get(number):
            if kind == wire.CANCEL:
                call.scope.cancel()
                self._undos.run(number)
            else:
                call.deliver(kind, body)
        elif kind == wire.CANCEL:
            self._undos.run(number)

    def _greet(self, kind: int, body: Any) -> None:
        match kind, body:
            case wire.HELLO, {"versions": list(versions)}:
                if wire.VERSION not in versions:
                    raise Unsupported(f"this node speaks only protocol {wire.VERSION}; upgrade it")
            case _:
                raise wire.ProtocolError("the first frame must be HELLO")
        self._greeted = True
        self._greeting.deadline = math.inf
        self._stream.send(wire.encode(wire.HELLO, 0, {"version": wire.VERSION}))

    def _begin(self, nursery: trio.Nursery, number: int, body: Any) -> None:
        operation, request_id, arguments, resumed = wire.split_request(body)
        if number == 0 or number in self._calls:
            raise wire.ProtocolError(f"call number {number} is in use")
        most = self._allowance
        size = wire.weigh(arguments) if most.used_calls else 0  # one alone is under any limit
        if most.used_calls >= most.calls or most.used_bytes + size > most.request_bytes:
            limits = f"{most.calls} requests, or {most.request_bytes >> 20} MiB of them"
            refuse(self._stream, NoCapacity(f"a connection may have {limits}, in flight"), number)
            return
        most.used_calls += 1
        most.used_bytes += size
        call = self._calls[number] = ClientCall(self._stream, number, request_id, resumed)
        call.unread = self._unread
        nursery.start_soon(self._answer, call, operation, arguments, size, name=operation)

    async def _hand_over(self, call: ClientCall, undo: Undo) -> None:
        """A cancelled call leaves nothing made, even if the cancellation comes after its reply."""
        if trio.current_effective_deadline() == -math.inf:
            undo.run()
            await trio.lowlevel.checkpoint()
        self._undos.keep(call.number, undo)

    async def _answer(
        self, call: ClientCall, operation: str, arguments: dict[str, Any], size: int
    ) -> None:
        started = time.monotonic()
        outcome, delivered = "client_gone", False
        try:
            try:
                outcome, frame = await self._work(call, operation, arguments)
                await self._stream.drain()
            finally:
                del self._calls[call.number]
                self._allowance.used_calls -= 1
                self._allowance.used_bytes -= size
            self._stream.send(frame)
            delivered = await self._stream.flush()
        finally:
            repeats.release_handles(call, operation, was_sent=delivered)
            known = operation if operation in OPERATIONS else "unknown"
            self._node.host.metrics.request(known, outcome, time.monotonic() - started)

    async def _work(
        self, call: ClientCall, operation: str, arguments: dict[str, Any]
    ) -> tuple[str, bytes]:
        """Gives the outcome's name, and the frame that ends the call."""
        try:
            with call.scope:
                await self._stream.drain()
                reply = await self._serve(self._node, call, operation, arguments)
                if call.undo:
                    await self._hand_over(call, call.undo)
                return "ok", wire.encode(wire.REPLY, call.number, reply)
            body = CANCELLED
        except Exception as error:
            body = Failed.of(error, operation).body
        outcome = "cancelled" if call.scope.cancelled_caught else body["type"]
        return outcome, wire.encode(wire.ERROR, call.number, body)
