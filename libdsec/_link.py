"""A client's way to its node. It sends requests again if the node goes away, and comes back."""

import abc
import contextlib
import itertools
import math
import os
import select
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from libdsec import wire
from libdsec._connection import Call, Connection
from libdsec._endpoints import ConnectionLost, Endpoint
from libdsec._exchange import Exchange, Source
from libdsec.errors import InvalidArgument, Unavailable
from libdsec.protocol.operations import OPERATIONS

T = TypeVar("T")

_BATCH = 4096
_MAX_TRIES = 1000  # so that a request that crashes the node does not do so for ever


class Link(abc.ABC):
    """All that differs between the async client and the blocking one."""

    endpoint: Endpoint
    is_open = False
    is_scripted = False
    is_in_worker = False
    """Then it never gives up, since the node could not tell that from the worker's own crash."""
    reconnect_timeout = 0.0
    away_s = 0.0
    """How long its calls have waited, in all, for a node that was away."""
    _is_copy = False

    def __init__(self) -> None:
        self._farewells: deque[dict[str, Any]] = deque()
        self.content_sent: deque[int] = deque()
        """An item for each piece that function calls have in flight. Threads can share it."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy makes connections of its own when it is first used."""
        kept = ("endpoint", "is_open", "is_in_worker", "reconnect_timeout")
        state = {name: value for name, value in vars(self).items() if name in kept}
        return type(self), (), state | {"_is_copy": True}

    def __del__(self) -> None:
        if self._is_copy:  # a handle that came alone has no client to close
            self.close()

    def acquire(self) -> Connection:
        if not self.is_open:
            raise InvalidArgument("the client is not open: call open(), or use it in a with block")
        return self._connection_for_call()

    async def reach(self) -> None:  # noqa: B027
        """Connects to a remote endpoint, if `acquire` may not block for that."""

    @abc.abstractmethod
    def _connection_for_call(self) -> Connection: ...

    @abc.abstractmethod
    def release(self, connection: Connection) -> None: ...

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    async def blocking(self, function: Callable[[], T]) -> T:
        """Runs a function that blocks for a short while."""

    @abc.abstractmethod
    async def shielded(self, work: Awaitable[T]) -> T:
        """Finishes `work` even in a cancelled task."""

    @abc.abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @property
    def unscripted(self) -> "Link":
        return self

    def _extended(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments

    async def perform(self, exchanges: Sequence[Exchange], *, hold: bool = False) -> Connection:
        """Has them in flight together, until each has its answer.

        With `hold`, the first data counts as one, and the caller releases the connection.
        """
        rest = deque(exchanges)
        patience = math.inf if self.is_in_worker else self.reconnect_timeout
        for each in exchanges if self.is_in_worker else ():
            each.deadline = None
        deadline = max((each.deadline or math.inf for each in exchanges), default=0)
        tries = 0
        lost_at = None
        try:
            while True:
                connection = None
                try:
                    if self.is_open and self.endpoint.is_remote:
                        await self.reach()
                    connection = self.acquire()
                    await self._perform_on(connection, rest, hold)
                    return connection
                except ConnectionLost as error:
                    now = time.monotonic()
                    reached = connection is not None and connection.was_greeted
                    lost_at = now if reached or lost_at is None else lost_at
                    tries += reached
                    if now >= min(lost_at + patience, deadline) or tries >= _MAX_TRIES:
                        raise Unavailable(*error.args) from None
                await self._wait_for_the_node(now - lost_at)
        except BaseException:
            if lost_at is not None:  # no node may have heard that they are no longer wanted
                self._farewells.extend(filter(None, (each.farewell() for each in rest)))
            raise

    async def _wait_for_the_node(self, waited_s: float) -> None:
        """Sleep until the next try, and for longer as the wait goes on."""
        seconds = min(0.01 + waited_s / 4, 0.25)
        self.away_s += seconds
        await self.sleep(seconds)

    async def _perform_on(self, connection: Connection, rest: deque[Exchange], hold: bool) -> None:
        begun: list[Exchange] = []
        unsent = iter([*rest])
        try:
            while self._farewells:
                with contextlib.suppress(IndexError):  # another thread may have taken the last
                    connection.begin("give_up", os.urandom(16), self._farewells.popleft())
            for each in itertools.islice(unsent, _BATCH):
                each.begin(connection)
                begun.append(each)
            while rest:
                await rest[0].finish(connection, until_data=hold)
                if rest[0].is_to_repeat:
                    await self._repeat(rest[0], connection, hold)
                rest.popleft()
                if following := next(unsent, None):
                    following.begin(connection)
                    begun.append(following)
        except BaseException as error:
            if not isinstance(error, ConnectionLost):
                await connection.abandon([each.call for each in begun if each.call])
            self.release(connection)
            raise
        if not hold:
            self.release(connection)

    async def _repeat(self, exchange: Exchange, connection: Connection, hold: bool) -> None:
        """A coordinator has lost its node for now."""
        since = time.monotonic()
        give_up = min(since + self.reconnect_timeout, exchange.deadline or math.inf)
        is_answered = False
        try:
            while exchange.is_to_repeat and (asked := time.monotonic()) < give_up:
                exchange.begin(connection)
                await exchange.finish(connection, until_data=hold)
                if exchange.is_to_repeat:
                    give_up += time.monotonic() - asked if exchange.deadline is None else 0
                    await self._wait_for_the_node(time.monotonic() - since)
            is_answered = not isinstance(exchange.error, Unavailable)
        except ConnectionLost:
            is_answered = True  # as far as this goes: `perform` takes it from here
            raise
        finally:
            if not is_answered and (farewell := exchange.farewell()):
                self._farewells.append(farewell)

    async def call(self, operation: str, arguments: dict[str, Any], **options: Any) -> Any:
        """The options are an Exchange's."""
        exchange = Exchange(operation, self._extended(arguments), **options)
        await self.perform([exchange])
        if exchange.error:
            raise exchange.error
        return exchange.reply

    async def hold(self, operation: str, arguments: dict[str, Any]) -> tuple["Hold", bytes]:
        """Starts a call that lasts, and gives the id that it sends first."""
        exchange = Exchange(operation, self._extended(arguments))
        connection = await self.perform([exchange], hold=True)
        if exchange.error or not exchange.call:
            self.release(connection)
            raise exchange.error or AssertionError
        return Hold(self, connection, exchange.call), exchange.reply

    async def collect(
        self, operation: str, arguments: dict[str, Any], **options: Any
    ) -> tuple[Any, bytes]:
        """The reply, and all that came on the streams before it."""
        pieces: list[bytes] = []

        async def sink(stream: int, data: wire.Buffer) -> None:
            pieces.append(bytes(data))

        restart = pieces.clear if OPERATIONS[operation].restartable else None
        reply = await self.call(operation, arguments, sink=sink, restart=restart, **options)
        return reply, b"".join(pieces)

    async def rows(self, operation: str, arguments: dict[str, Any]) -> list[Any]:
        """A listing can outgrow a frame, so it comes as a stream of msgpack values."""
        return wire.decode_rows((await self.collect(operation, arguments))[1])


@dataclass(frozen=True)
class Hold:
    """A call that stays open, so that the node notices if the client goes."""

    link: Link
    connection: Connection
    call: Call

    async def end(self) -> None:
        await self.connection.abandon([self.call])
        self.link.release(self.connection)


def attach_input(arguments: dict[str, Any], data: bytes) -> Source | None:
    """Puts the start of `data` in the request, and returns a source for the rest, if any."""
    arguments["input"] = data[: wire.INLINE_BYTES]
    if len(data) <= wire.INLINE_BYTES:
        return None
    arguments["more_input"] = True
    rest = memoryview(data)[wire.INLINE_BYTES :]

    async def source() -> memoryview:
        nonlocal rest
        piece, rest = rest[: wire.CHUNK_BYTES], rest[wire.CHUNK_BYTES :]
        return piece

    return source


def is_readable(fd: int, timeout: float) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(min(timeout, 1e6) * 1000))


def attach_file(arguments: dict[str, Any], fd: int) -> Source:
    """A source of what comes from a descriptor, as it comes."""
    arguments |= {"input": b"", "more_input": True}

    async def source() -> bytes | None:
        return os.read(fd, wire.CHUNK_BYTES) if is_readable(fd, 0) else None

    return source
