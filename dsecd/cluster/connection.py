"""One coordinator's connection. It carries the calls of many clients, and the coordinator's own."""

import contextlib
import logging
from typing import Any

from dsec.dsecd.cluster.calls import Calls
from dsec.dsecd.cluster.claims import Claim
from dsec.dsecd.cluster.relayed_call import RelayedCall, Seat
from dsec.dsecd.cluster.services import Services
from dsec.dsecd.common.stream import ByteStream
from dsec.dsecd.core.call import Failed
from dsec.dsecd.core.undos import Undos
from dsec.dsecd.core.usage import Caller
from dsec.dsecd.node import Node
from libdsec import wire
from libdsec.errors import Unavailable

log = logging.getLogger("dsec.cluster")


class CoordinatorConnection:
    def __init__(self, stream: ByteStream, node: Node, services: Services, calls: Calls) -> None:
        self._stream, self._node, self._services, self._calls = stream, node, services, calls
        self._seated: dict[int, RelayedCall] = {}
        self._undos = Undos()
        self._caller: Caller | None = None
        """Of the next request. The coordinator's own have none."""
        self._claim: Claim | None = None

    async def serve(self, data: wire.Buffer) -> None:
        """When it has gone, its clients' calls go on."""
        reader = wire.FrameReader()
        try:
            while data or (data := await self._stream.receive()):
                for frame in reader.feed(data):
                    self._dispatch(*frame)
                data = b""
        except wire.ProtocolError as error:
            log.warning("coordinator dropped", extra={"cause": str(error)})
        finally:
            for number in self._seated:
                if call := self._find(number):
                    self._calls.unseat(call)

    def _find(self, number: int) -> RelayedCall | None:
        """It may have been taken up elsewhere."""
        call = self._seated.get(number)
        return call if call and call.seat == (self._stream, number) else None

    def _dispatch(self, kind: int, number: int, body: Any) -> None:
        if kind == wire.PREFACE:
            self._caller = Caller(*body[:3])
            self._claim = body[3]
            if body[3]:
                with contextlib.suppress(Unavailable):  # its witness has it too
                    self._calls.claims.put([body[3]])
        elif kind == wire.REQUEST:
            self._begin(number, body)
        elif kind == wire.ACK:
            for each in body:
                if (call := self._find(each)) and call.answer:
                    self._undos.keep(each, call.answer.undo)
                    self._calls.close(call, delivered=True)
                self._seated.pop(each, None)
        elif kind == wire.HELLO:
            hello = {"version": wire.VERSION, "node": self._node.host.node_id}
            self._stream.send(wire.encode(wire.HELLO, 0, hello))
        elif kind == wire.CANCEL:
            call = self._find(number)
            if call and call.answer:
                self._undos.keep(number, call.answer.undo)
            self._undos.run(number)
            if call:
                call.scope.cancel()
        elif kind == wire.DROP:
            if call := self._find(number):
                self._calls.unseat(call) if body else self._calls.drop(call)
        elif (call := self._find(number)) and not call.answer:
            try:
                call.deliver(kind, body)
            except (wire.ProtocolError, TypeError):  # one client's mistake
                self._calls.drop(call)

    def _begin(self, number: int, body: object) -> None:
        caller, self._caller = self._caller, None
        if caller is None:
            self._node.nursery.start_soon(self._answer, number, *wire.split_request(body)[:3])
        elif isinstance(
            begun := self._calls.begin(Seat(self._stream, number), caller, body, self._claim), tuple
        ):
            self._undos.keep(number, begun.undo)
        else:
            self._seated[number] = begun

    async def _answer(self, number: int, name: str, request_id: bytes, arguments: Any) -> None:
        try:
            reply = await self._services.serve(name, request_id, arguments)
            frame = wire.encode(wire.REPLY, number, reply)
        except Exception as error:
            frame = wire.encode(wire.ERROR, number, Failed.of(error, name).body)
        self._stream.send(frame)
