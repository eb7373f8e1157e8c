"""Gives each call in progress a blocking connection of its own, so that threads share nothing.

The methods are coroutines only to share the async client's code. They never suspend.
"""

import contextlib
import os
import socket
import time
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from libdsec._connection import CANCEL_TIMEOUT_S, Call, Connection
from libdsec._endpoints import Line
from libdsec._transport import Transport, is_readable
from libdsec.errors import DSecError

T = TypeVar("T")

_MAX_IDLE = 16
_all_transports: "weakref.WeakSet[BlockingTransport]" = weakref.WeakSet()


class BlockingConnection(Connection):
    """A connection that one thread uses at a time."""

    def __init__(self, line: Line, shard: int | None) -> None:
        super().__init__(line, shard)
        line.socket.setblocking(True)

    async def flush(self) -> None:
        while self._unsent.size and self.failure is None:
            self._write()

    async def receive(self, call: Call, timeout: float | None = None) -> tuple[int, Any] | None:
        while not call.inbox:
            self._check()
            if timeout is not None and not is_readable(self._socket.fileno(), timeout):
                return None
            self._read()
        return call.inbox.popleft()

    async def abandon(self, calls: list[Call]) -> None:
        with contextlib.suppress(DSecError, OSError):
            self._socket.settimeout(CANCEL_TIMEOUT_S)
            await self._cancel(calls)
        self.close()  # an interrupt can land in the middle of a frame

    def interrupt(self) -> None:
        """Wake the thread that is using this connection, which then closes it."""
        self.failure = self.failure or DSecError("the client was closed during the call")
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


class BlockingTransport(Transport):
    """The blocking client's transport, which has a pool of connections for each shard."""

    def __init__(self) -> None:
        super().__init__()
        # Each operation on these is atomic, so there is no lock for a fork to find held.
        self._idle: dict[int | None, list[Connection]] = {}
        self._busy: set[Connection] = set()
        self._cancel_loops: set[Callable[[], object]] = set()
        _all_transports.add(self)

    def _connection_for_call(self, shard: int | None) -> Connection:
        idle = self._idle.setdefault(shard, [])
        while True:
            try:
                connection = idle.pop()
            except IndexError:
                connection = BlockingConnection(self.endpoint.connect(shard), shard)
                break
            if connection.is_usable():
                break
        self._busy.add(connection)
        return connection

    def release(self, connection: Connection) -> None:
        self._busy.discard(connection)
        idle = self._idle[connection.shard]
        if connection.failure is None and len(idle) < max(2, _MAX_IDLE // self.shard_count):
            idle.append(connection)
        else:
            connection.close()

    def close(self) -> None:
        for cancel in self._cancel_loops.copy():
            cancel()
        for connection in self._busy.copy():
            assert isinstance(connection, BlockingConnection)
            connection.interrupt()
        for idle in [*self._idle.values()]:
            with contextlib.suppress(IndexError):
                while True:
                    idle.pop().close()

    def forget_parent(self) -> None:
        """Close a forked child's copies of the connections. The parent's go on working."""
        for connection in self._busy:
            self._idle[connection.shard].append(connection)
        self._busy.clear()
        self._cancel_loops.clear()
        self.close()

    async def blocking(self, function: Callable[[], T]) -> T:
        return function()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def in_event_loop(self, work: Callable[[Transport], Awaitable[T]]) -> T:
        """Run `work` in a thread, since the caller's own may have an event loop already."""
        from concurrent.futures import CancelledError  # No other call needs these slow imports.

        from anyio.from_thread import start_blocking_portal

        from libdsec._async_transport import AsyncTransport

        async def with_a_transport() -> T:
            with contextlib.closing(AsyncTransport()) as transport:
                vars(transport).update(self._settings())
                return await work(transport)

        with start_blocking_portal() as portal:
            future = portal.start_task_soon(with_a_transport)
            self._cancel_loops.add(future.cancel)
            try:
                return future.result()
            except CancelledError:
                raise DSecError("the client was closed during the call") from None
            finally:
                self._cancel_loops.discard(future.cancel)

    async def shielded(self, work: Awaitable[T]) -> T:
        return await work


def _after_fork() -> None:
    for transport in _all_transports:
        transport.forget_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def run(work: Awaitable[T]) -> T:
    """Run a coroutine of the async client. Over a BlockingTransport it never suspends."""
    try:
        work.__await__().send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    raise AssertionError("a blocking call suspended")
