"""The node's end of a connection, whether its peer is a client, a worker or a coordinator."""

import contextlib
import logging
import math
import socket
from typing import Any, Generic, Protocol, TypeVar

import trio

from dsec.dsecd.common.stream import ByteStream
from dsec.dsecd.core.call import ClientCall, ReplyRoute
from dsec.dsecd.core.undos import Undos
from dsec.dsecd.server.requests import Request
from libdsec import wire
from libdsec.errors import DSecError, InvalidArgument, Unsupported, error_to_wire

HELLO_TIMEOUT_S = 10
_MAX_HELLO_BYTES = 4096

log = logging.getLogger("dsec.connection")

C = TypeVar("C", bound=ClientCall)


def refuse(stream: ByteStream, error: DSecError, number: int = 0) -> None:
    """Send an error for the call with that number. Call 0 stands for the connection itself."""
    stream.send(wire.encode(wire.ERROR, number, error_to_wire(error)))


async def peek_at_hello(client: socket.socket) -> dict[str, object] | None:
    """Return the body of a client's HELLO without taking it. Return None if none comes."""
    with trio.move_on_after(HELLO_TIMEOUT_S), contextlib.suppress(OSError, wire.ProtocolError):
        await trio.lowlevel.wait_readable(client)
        while data := client.recv(_MAX_HELLO_BYTES, socket.MSG_PEEK):
            if frames := wire.FrameReader().feed(data):
                kind, _, body = frames[0]
                return body if kind == wire.HELLO and isinstance(body, dict) else None
            if len(data) == _MAX_HELLO_BYTES:
                break
            await trio.sleep(0.01)
    return None


class Policy(Protocol[C]):
    """What differs between the kinds of peer. Above all, it decides how long a call lives.

    A method that raises `wire.ProtocolError` ends the connection.
    """

    peer: str
    """What the log calls the peer."""
    hello: dict[str, object]
    """The fields that the node's HELLO has besides its version."""
    max_backlog_bytes: float
    """The peer is dropped if it sends more while this much waits to be sent to it."""

    def on_request(self, connection: "Connection[C]", number: int, request: Request) -> None:
        """Start a call and `add` it to the connection, or answer the request at once."""

    def on_frame(self, connection: "Connection[C]", kind: int, number: int, body: Any) -> None:
        """Handle a frame that is neither the handshake, a REQUEST nor a CANCEL."""

    def on_close(self, connection: "Connection[C]") -> None:
        """Deal with the calls that are still open when the peer has gone."""


class Connection(Generic[C]):
    """Does the handshake, reads frames, finds each frame's call, and cancels and undoes calls."""

    nursery: trio.Nursery
    """Holds the tasks that end with the connection. It is open while `serve` runs."""

    def __init__(self, stream: ByteStream, policy: Policy[C], *, waited_s: float = 0) -> None:
        """`waited_s` is how much of the time for its HELLO the peer has had already."""
        self.stream = stream
        self.undos = Undos()
        self._policy = policy
        self._calls: dict[int, C] = {}
        self._has_hello = False
        self._hello_scope = trio.move_on_after(max(0, HELLO_TIMEOUT_S - waited_s))

    async def serve(self, received: wire.Buffer = b"") -> None:
        """Serve the peer until it has gone. `received` is what has been read from it already."""
        async with trio.open_nursery() as self.nursery:
            try:
                await self._read_frames(received)
            except wire.ProtocolError as error:
                log.warning(f"{self._policy.peer} dropped", extra={"cause": str(error)})
                refuse(self.stream, InvalidArgument(f"protocol error: {error}"))
            except Unsupported as error:
                refuse(self.stream, error)
            finally:
                self._policy.on_close(self)
            self.stream.close()
            self.nursery.cancel_scope.cancel()

    def route(self, number: int) -> ReplyRoute:
        return ReplyRoute(self.stream, number)

    def add(self, call: C) -> None:
        """Record that frames with the call's number are meant for it."""
        self._calls[call.route.number] = call

    def find(self, number: int) -> C | None:
        """Return the open call with that number, unless it has left this connection since."""
        call = self._calls.get(number)
        return call if call and call.is_attached_to(self.stream, number) else None

    def open_calls(self) -> list[C]:
        return [call for call in map(self.find, self._calls) if call]

    def remove(self, number: int) -> None:
        """Free a call's number. A late CANCEL can still undo what the call has made."""
        if call := self.find(number):
            self.undos.keep(number, call.undo_of_reply)
        self._calls.pop(number, None)

    async def _read_frames(self, data: wire.Buffer) -> None:
        reader = wire.FrameReader()
        with self._hello_scope:
            data = data or await self.stream.receive()
            while data:
                for frame, size in reader.feed_with_sizes(data):
                    self._dispatch(frame, size)
                if self.stream.backlog > self._policy.max_backlog_bytes:
                    raise wire.ProtocolError("it goes on asking, and reads no answers")
                data = await self.stream.receive()
        if self._hello_scope.cancelled_caught:
            raise wire.ProtocolError(f"no HELLO came in {HELLO_TIMEOUT_S} s")

    def _dispatch(self, frame: wire.Frame, size: int) -> None:
        kind, number, body = frame
        if not self._has_hello:
            self._shake_hands(kind, body)
        elif kind == wire.REQUEST:
            self._policy.on_request(self, number, Request.from_wire(body, size))
        elif kind == wire.CANCEL:
            self._cancel(number)
        else:
            self._policy.on_frame(self, kind, number, body)

    def _shake_hands(self, kind: int, body: Any) -> None:
        match kind, body:
            case wire.HELLO, {"versions": list(versions)}:
                if wire.VERSION not in versions:
                    raise Unsupported(f"this node speaks only protocol {wire.VERSION}; upgrade it")
            case _:
                raise wire.ProtocolError("the first frame must be HELLO")
        self._has_hello = True
        self._hello_scope.deadline = math.inf
        hello = {"version": wire.VERSION, **self._policy.hello}
        self.stream.send(wire.encode(wire.HELLO, 0, hello))

    def _cancel(self, number: int) -> None:
        """Cancel a call. It leaves nothing made, even if the CANCEL has crossed its reply."""
        if call := self.find(number):
            call.scope.cancel()
            self.undos.keep(number, call.undo_of_reply)
        self.undos.run(number)
