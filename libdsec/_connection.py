"""Frames a client's calls on one socket. Subclasses supply the waiting, async or blocking."""

import abc
import itertools
import select
import socket
import time
from collections import deque
from typing import Any

from libdsec import wire
from libdsec._endpoints import ConnectionLost, Line
from libdsec.errors import DSecError, InvalidArgument, Unavailable, error_from_wire

CANCEL_TIMEOUT_S = 5.0
"""How long a cancelled call waits to hear that the node has ended its work."""


class Call:
    """A request's number on its connection, and the frames that have come for it."""

    __slots__ = ("inbox", "number")

    def __init__(self, number: int) -> None:
        self.number = number
        self.inbox: deque[tuple[int, Any]] = deque()


class Connection(abc.ABC):
    """One connection to a node or a coordinator, with the calls that are in flight on it."""

    def __init__(self, line: Line, shard: int | None) -> None:
        self.shard = shard
        """The shard that it was opened to, if any."""
        self.shard_count = 1
        """How many shards the node has, once it has greeted."""
        self._socket, self._unsent, self._receiver = line
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)
        self._reader = wire.FrameReader()
        self._numbers = itertools.count(1)
        self._calls: dict[int, Call] = {}
        self.failure: Exception | None = None
        self.was_greeted = False

    @abc.abstractmethod
    async def flush(self) -> None:
        """Send what has been posted."""

    @abc.abstractmethod
    async def receive(self, call: Call, timeout: float | None = None) -> tuple[int, Any] | None:
        """Return the kind and the body of the call's next frame, or None if none came in time."""

    @abc.abstractmethod
    async def abandon(self, calls: list[Call]) -> None:
        """Cancel the calls, even from a cancelled task, and wait a little for their ends."""

    def _arrived(self, call: Call) -> None:  # noqa: B027
        """Hear that a frame has been put in the call's inbox."""

    def begin(self, operation: str, *rest: object) -> Call:
        """Post a request. `rest` are its id, its arguments and, for a repeat, its offsets."""
        call = Call(next(self._numbers))
        try:
            frame = wire.encode(wire.REQUEST, call.number, (operation, *rest))
            wire.check(frame)
        except wire.ProtocolError as error:
            name = next(filter(None, map(wire.name_unsendable, rest)), None)
            what = f"{name} in this" if name else "this"
            raise InvalidArgument(f"cannot send {what} {operation} request: {error}") from None
        self._unsent.add(frame)
        self._calls[call.number] = call
        return call

    def is_unanswered(self, call: Call) -> bool:
        return self._calls.get(call.number) is call

    def post(self, kind: int, call: Call, body: object) -> None:
        self._unsent.add(wire.encode(kind, call.number, body))

    def post_input(self, call: Call, data: wire.Buffer) -> None:
        self._unsent.add(wire.data_head(call.number, wire.INPUT, len(data)), data)

    def close(self, failure: Exception | None = None) -> None:
        self.failure = self.failure or failure or DSecError("the client was closed during the call")
        self._close_socket()

    def _close_socket(self) -> None:
        self._socket.close()

    def is_usable(self) -> bool:
        """Return whether it still works. This notices a node that went while no call was made."""
        if self.failure is None and not self._calls and self._poller.poll(0):
            self._read(socket.MSG_DONTWAIT)
        return self.failure is None

    async def _cancel(self, calls: list[Call]) -> None:
        # A create that has been answered is cancelled too: the node then stops its sandbox.
        for call in calls:
            self.post(wire.CANCEL, call, None)
        await self.flush()
        deadline = time.monotonic() + CANCEL_TIMEOUT_S
        for call in calls:
            while call.number in self._calls and (left := deadline - time.monotonic()) > 0:
                await self.receive(call, left)

    def _lost(self, cause: object) -> None:
        self.close(ConnectionLost(f"the connection to the node was lost: {cause}"))

    def _write(self) -> None:
        try:
            self._unsent.send(self._socket)
        except BlockingIOError:
            pass
        except OSError as error:
            if error.errno is None:  # the timeout that `abandon` has set
                raise
            self._unsent.clear()  # the node may have said why; reading will find that

    def _read(self, flags: int = 0) -> None:
        try:
            data = self._receiver.receive(self._socket, flags)
            frames = self._reader.feed(data)
        except BlockingIOError:
            return
        except OSError as error:
            self._lost(error)
            return
        except wire.ProtocolError as error:
            self.close(Unavailable(f"the node sent a bad frame: {error}"))
            return
        if not data:
            self._lost("the node closed it")
        for kind, number, body in frames:
            call = self._calls.get(number)
            if call is not None:
                call.inbox.append((kind, body))
                if kind in (wire.REPLY, wire.ERROR):
                    del self._calls[number]
                self._arrived(call)
            elif number == 0 and kind == wire.ERROR:
                self.close(error_from_wire(body))
            elif kind == wire.HELLO:
                self.was_greeted = True
                self.shard_count = body.get("shards", 1)

    def _check(self) -> None:
        if self.failure is not None:
            raise type(self.failure)(*self.failure.args)
