"""Follows one request from its first frame to its answer, over however many connections."""

import os
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from libdsec import wire
from libdsec._connection import Call, Connection
from libdsec._inputs import plain
from libdsec.errors import DSecError, Unavailable, error_from_wire
from libdsec.protocol import operations
from libdsec.protocol.entry import AnyOperation
from libdsec.results import Progress, from_wire

_INPUT_POLL_S = 0.02
_ID_BYTES = 32
_ANSWERS = (wire.REPLY, wire.ERROR)

Source = Callable[[], Awaitable[bytes | memoryview | None]]
"""A function that returns the next piece of an upload, of at most `wire.CHUNK_BYTES`.

An empty piece marks the end, and None means that there is nothing yet.
"""
Sink = Callable[[int, wire.Buffer], Awaitable[None]]
ProgressHandler = Callable[[Progress], object]


def shard_of(
    operation: AnyOperation, request_id: bytes, arguments: dict[str, Any], shard_count: int
) -> int | None:
    if shard_count == 1:
        return None
    from libdsec.protocol import shards  # Only a large node makes a client load its hashes.

    return shards.shard_of_request(operation.name, request_id, arguments, shard_count)


class Exchange:
    """One request, with its streams and its answer. A transport sends it, and may send it again.

    `source` gives its further input, and `sink` takes its output. After `timeout` seconds with no
    answer, the node counts as unresponsive. If there is a `restart`, the output need not be the
    same each time: a repeat calls that function, and then gets the output from its start.
    """

    def __init__(
        self,
        operation: AnyOperation,
        arguments: dict[str, Any],
        *,
        source: Source | None = None,
        sink: Sink | None = None,
        restart: Callable[[], None] | None = None,
        on_progress: ProgressHandler | None = None,
        timeout: float | None = None,
    ) -> None:
        self.call: Call | None = None
        self.reply: Any = None
        self.error: DSecError | OSError | None = None
        self.is_to_repeat = False
        """Whether its `error` says that the request may be sent again, under the same id."""
        self.is_redirected = False
        """Whether its `error` says that another of the node's processes serves the request."""
        self.deadline = None if timeout is None else time.monotonic() + timeout
        self._operation = operation
        self._request_id = os.urandom(16)
        self._arguments = arguments
        self._started = time.monotonic()
        self._source = source
        self._sink = sink
        self._restart = restart
        self._on_progress = on_progress
        self._through = [0, 0, 0]  # How much of each stream has got through.
        self._uncredited: deque[wire.Buffer] = deque()
        self._redirected_to: int | None = None
        self._may_have_begun = False
        """Whether an attempt before the latest one may have reached the process that serves it."""

    def shard(self, shard_count: int) -> int | None:
        """Return the shard to send the request to, as `shards.shard_of_request` does."""
        if self.is_redirected:
            return self._redirected_to
        return shard_of(self._operation, self._request_id, self._arguments, shard_count)

    def begin(self, connection: Connection) -> None:
        """Send the request, or send it again unless its answer had already come."""
        if self.call is None:
            try:
                self.call = connection.begin(
                    self._operation.name, self._request_id, self._arguments
                )
            except DSecError as error:
                self.error = error
        elif self.call.inbox and self.call.inbox[-1][0] in _ANSWERS:
            self.call.number = 0  # It has no number on this connection.
        else:
            self._send_again(connection)

    def _send_again(self, connection: Connection) -> None:
        self._may_have_begun |= not self.is_redirected
        self.error = None
        self.is_to_repeat = self.is_redirected = False
        if self._restart:
            self._restart()
            self._through = [0, 0, 0]
        arguments = self._arguments
        whole = plain(arguments.get("timeout"))
        if self._operation.timed_by_node and isinstance(whole, int | float):
            left = max(whole - (time.monotonic() - self._started), min(whole, 0.5))
            arguments = arguments | {"timeout": left}
        offsets = [self._through] if self._may_have_begun else []
        self.call = connection.begin(self._operation.name, self._request_id, arguments, *offsets)
        for piece in self._uncredited:
            connection.post_input(self.call, piece)

    def outcome(self) -> Any:
        """Return the reply of a finished exchange, or raise its error."""
        if self.error:
            raise self.error
        return self.reply

    def abandon_arguments(self) -> dict[str, Any] | None:
        """Return the arguments of `give_up`, if the request may have begun something to end."""
        arguments = self._arguments
        is_create = self._operation is operations.CREATE
        if self.call is None or not (is_create or "id" in arguments):
            return None
        if "run" in arguments or (is_create and "key" in arguments["args"]):
            return None  # The work of a replay session goes on without its client.
        return {"id": arguments.get("id"), "request": self._request_id}

    def _credit(self, count: int) -> None:
        """Drop the input that the node has credited, which will not have to be sent again."""
        self._through[wire.INPUT] += count
        while count:
            piece = self._uncredited.popleft()
            if len(piece) > count:
                self._uncredited.appendleft(memoryview(piece)[count:])
            count -= min(count, len(piece))

    async def finish(self, connection: Connection, *, until_data: bool = False) -> None:
        """Feed and read the streams until there is a `reply` or an `error`.

        With `until_data`, the id that comes first on an output is the reply, and the call stays
        open.
        """
        call = self.call
        if call is None:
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
                self.error = error_from_wire(body)
                self.is_redirected = "shard" in body
                self._redirected_to = body.get("shard")
                self.is_to_repeat = "again" in body and not self.is_redirected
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
