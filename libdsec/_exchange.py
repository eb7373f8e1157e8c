"""The frames of one request, from the first to its answer, over however many connections."""

import os
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from libdsec import wire
from libdsec._connection import Call, Connection
from libdsec._inputs import plain
from libdsec.errors import DSecError, Unavailable, error_from_wire
from libdsec.protocol.operations import OPERATIONS
from libdsec.results import Progress, from_wire

_INPUT_POLL_S = 0.02
_ID_BYTES = 32
_ANSWERS = (wire.REPLY, wire.ERROR)

Source = Callable[[], Awaitable[bytes | memoryview | None]]
"""Gives the next piece of an upload, at most `wire.CHUNK_BYTES` long, and an empty one at the end.

None means that there is nothing yet.
"""
Sink = Callable[[int, wire.Buffer], Awaitable[None]]
ProgressHandler = Callable[[Progress], object]


class Exchange:
    """After `patience` seconds with no answer, the node counts as unresponsive.

    With `restart`, its output need not be the same each time, and starts again after that call.
    """

    def __init__(
        self,
        operation: str,
        arguments: dict[str, Any],
        *,
        source: Source | None = None,
        sink: Sink | None = None,
        restart: Callable[[], None] | None = None,
        on_progress: ProgressHandler | None = None,
        patience: float | None = None,
    ) -> None:
        self.call: Call | None = None
        self.reply: Any = None
        self.error: DSecError | OSError | None = None
        self.is_to_repeat = False
        """Its `error` says that the request may be sent again, under the same id."""
        self.deadline = None if patience is None else time.monotonic() + patience
        self._request = (operation, os.urandom(16), arguments)
        self._started = time.monotonic()
        self._source, self._sink, self._restart = source, sink, restart
        self._on_progress = on_progress
        self._through = [0, 0, 0]  # for each stream
        self._uncredited: deque[wire.Buffer] = deque()

    def begin(self, connection: Connection) -> None:
        """Sends the request, or sends it again, unless its answer had come."""
        if self.call is None:
            try:
                self.call = connection.begin(*self._request)
            except DSecError as error:
                self.error = error
        elif self.call.inbox and self.call.inbox[-1][0] in _ANSWERS:
            self.call.number = 0  # it has none on this connection
        else:
            self.error, self.is_to_repeat = None, False
            if self._restart:
                self._restart()
                self._through = [0, 0, 0]
            operation, request_id, arguments = self._request
            whole = plain(arguments.get("timeout"))
            if OPERATIONS[operation].timed_by_node and isinstance(whole, int | float):
                left = max(whole - (time.monotonic() - self._started), min(whole, 0.5))
                arguments = arguments | {"timeout": left}
            self.call = connection.begin(operation, request_id, arguments, self._through)
            for piece in self._uncredited:
                connection.post_input(self.call, piece)

    def farewell(self) -> dict[str, Any] | None:
        """The arguments of `give_up`, if the request may have begun something."""
        operation, request_id, arguments = self._request
        if self.call is None or not (operation == "create" or "id" in arguments):
            return None
        if "run" in arguments or (operation == "create" and "key" in arguments["args"]):
            return None  # a script's work goes on without it
        return {"id": arguments.get("id"), "request": request_id}

    def _credit(self, count: int) -> None:
        self._through[wire.INPUT] += count
        while count:
            piece = self._uncredited.popleft()
            if len(piece) > count:
                self._uncredited.appendleft(memoryview(piece)[count:])
            count -= min(count, len(piece))

    async def finish(self, connection: Connection, *, until_data: bool = False) -> None:
        """Feeds and reads its streams until it has a `reply` or an `error`."""
        if (call := self.call) is None:
            return
        credit = wire.WINDOW_BYTES - sum(map(len, self._uncredited))
        owed = [0, 0, 0]
        while True:
            await connection.flush()
            timeout = self.deadline and max(self.deadline - time.monotonic(), 0.001)
            if self._source is not None and credit >= wire.CHUNK_BYTES and not call.inbox:
                if (piece := await self._source()) is not None:
                    connection.post_input(call, piece)
                    self._uncredited.append(piece)
                    credit -= len(piece)
                    if not piece:
                        self._source = None
                    continue
                timeout = _INPUT_POLL_S
            if (frame := await connection.receive(call, timeout)) is None:
                if self.deadline is None:
                    continue
                connection.post(wire.CANCEL, call, None)
                await connection.flush()
                self.error = Unavailable("the node did not answer in time")
                return
            kind, body = frame
            if kind == wire.REPLY:
                self.reply = body
                return
            if kind == wire.ERROR:
                self.error, self.is_to_repeat = error_from_wire(body), "again" in body
                return
            if kind == wire.CREDIT:
                credit += body[1]
                self._credit(body[1])
            elif kind == wire.DATA and until_data:
                self.reply = (self.reply or b"") + body[1]
                self._through[body[0]] += len(body[1])
                if len(self.reply) >= _ID_BYTES:
                    return
            elif kind == wire.DATA and self._sink is not None:
                stream, data = body
                await self._sink(stream, data)
                self._through[stream] += len(data)
                owed[stream] += len(data)
                if owed[stream] >= wire.CHUNK_BYTES:
                    connection.post(wire.CREDIT, call, (stream, owed[stream]))
                    owed[stream] = 0
            elif kind == wire.EVENT and self._on_progress is not None:
                self._on_progress(from_wire(Progress, body))
