"""Carries many calls on one connection, under asyncio or trio.

There is no background task, so a client needs no nursery and outlives any one event loop. One of
the waiting calls reads the socket for all of them, and hands that job on when it is done.
"""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio

from libdsec._connection import CANCEL_TIMEOUT_S, Call, Connection
from libdsec._endpoints import ConnectionLost, Line
from libdsec._transport import Transport
from libdsec.errors import DSecError

T = TypeVar("T")


class AsyncConnection(Connection):
    """A connection that the tasks of one event loop share."""

    def __init__(self, line: Line, shard: int | None) -> None:
        super().__init__(line, shard)
        line.socket.setblocking(False)
        self.pid = os.getpid()
        self._reading = False
        self._followers: dict[Call, anyio.Event] = {}
        self._writable: anyio.Event | None = None  # set while one task waits to write

    async def flush(self) -> None:
        while self._unsent.size and self.failure is None:
            if self._writable is not None:
                await self._writable.wait()
                continue
            self._write()
            if self._unsent.size:
                self._writable = writable = anyio.Event()
                try:
                    await anyio.wait_writable(self._socket)
                finally:
                    self._writable = None
                    writable.set()
                    self._close_socket_if_failed()

    async def receive(self, call: Call, timeout: float | None = None) -> tuple[int, Any] | None:
        if timeout is not None:
            with anyio.move_on_after(timeout):
                return await self.receive(call)
            return None
        try:
            while not call.inbox:
                self._check()
                if self._reading:
                    self._followers[call] = wake_up = anyio.Event()
                    await wake_up.wait()
                    continue
                self._reading = True
                try:
                    await anyio.wait_readable(self._socket)
                finally:
                    self._reading = False
                    self._close_socket_if_failed()
                self._check()
                self._read()
            return call.inbox.popleft()
        finally:
            self._followers.pop(call, None)
            if self._followers and not self._reading:
                self._followers.popitem()[1].set()

    def _arrived(self, call: Call) -> None:
        if wake_up := self._followers.pop(call, None):
            wake_up.set()

    async def abandon(self, calls: list[Call]) -> None:
        with anyio.move_on_after(CANCEL_TIMEOUT_S, shield=True), contextlib.suppress(DSecError):
            await self._cancel(calls)

    def _close_socket(self) -> None:
        """Close the socket, or wake the tasks that wait on it, of which the last then closes it.

        Under asyncio, a task that wakes removes whatever wait there is on its descriptor. If that
        had been closed, a new connection could have the same number, and would never be woken.
        """
        is_awaited = self._reading or self._writable is not None
        if is_awaited and self.pid == os.getpid():
            with contextlib.suppress(OSError):  # It may have been reset, which wakes them too.
                self._socket.shutdown(socket.SHUT_RDWR)
        else:
            self._socket.close()

    def _close_socket_if_failed(self) -> None:
        if self.failure is not None:
            self._close_socket()


class AsyncTransport(Transport):
    """The async client's transport, which has one connection, and one more for each shard."""

    def __init__(self) -> None:
        super().__init__()
        self._connections: dict[int | None, AsyncConnection] = {}
        self._dialling: dict[int | None, anyio.Event] = {}

    def _is_connected(self, shard: int | None) -> bool:
        connection = self._connections.get(shard)
        if connection is not None and connection.pid != os.getpid():
            connection.close()  # only this forked child's copy
        return connection is not None and connection.is_usable()

    async def reach(self, shard: int | None) -> None:
        """Connect if there is no connection. One task dials, in a thread, and the others wait."""
        if shard in self._dialling:
            await self._dialling[shard].wait()
        elif self.is_open and not self._is_connected(shard):
            self._dialling[shard] = anyio.Event()
            try:
                self._connections[shard] = AsyncConnection(await self._dial(shard), shard)
            finally:
                self._dialling.pop(shard).set()
            if not self.is_open:
                self.close()

    async def _dial(self, shard: int | None) -> Line:
        """Connect in a thread, which is left to itself if the task is cancelled."""
        from anyio import to_thread  # The blocking client never needs this slow import.

        is_wanted = True

        def connect() -> Line:
            line = self.endpoint.connect(shard)
            if not is_wanted:
                line.socket.close()
            return line

        try:
            return await to_thread.run_sync(connect, abandon_on_cancel=True)
        finally:
            is_wanted = False

    def _connection_for_call(self, shard: int | None) -> Connection:
        if not self._is_connected(shard):
            if self.endpoint.is_remote:
                raise ConnectionLost("cannot reach the node or a coordinator")
            self._connections[shard] = AsyncConnection(self.endpoint.connect(shard), shard)
        return self._connections[shard]

    def release(self, connection: Connection) -> None:
        pass

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()

    async def blocking(self, function: Callable[[], T]) -> T:
        from anyio import to_thread  # The blocking client never needs this slow import.

        return await to_thread.run_sync(function)

    async def sleep(self, seconds: float) -> None:
        await anyio.sleep(seconds)

    async def in_event_loop(self, work: Callable[[Transport], Awaitable[T]]) -> T:
        return await work(self)

    async def shielded(self, work: Awaitable[T]) -> T:
        with anyio.CancelScope(shield=True):
            return await work
        raise AssertionError("a shielded scope was cancelled")
