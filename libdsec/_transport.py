"""Carries a client's requests to its node, and sends them again if the node goes and comes back."""

import abc
import contextlib
import itertools
import math
import os
import select
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from libdsec._connection import Connection
from libdsec._endpoints import ConnectionLost, Endpoint
from libdsec._exchange import Exchange
from libdsec.errors import InvalidArgument, Unavailable
from libdsec.protocol import operations

T = TypeVar("T")

_BATCH = 4096
_MAX_TRIES = 1000  # A request that crashes the node must not do so for ever.


class Transport(abc.ABC):
    """A client's connections, and its way of waiting.

    This is all that differs between the async client and the blocking one.
    """

    endpoint: Endpoint
    is_open = False
    is_in_worker = False
    """Whether the client is in a rollout's worker.

    Then it waits for the node without a limit, since the node could not tell its giving up from the
    worker's own crash.
    """
    reconnect_timeout = 0.0
    away_s = 0.0
    """How long its calls have waited, in all, for a node that was away."""
    _is_copy = False

    def __init__(self) -> None:
        self._abandoned: deque[dict[str, Any]] = deque()
        """The arguments of each `give_up` that is to be sent once there is a connection again."""
        self.content_sent: deque[int] = deque()
        """This has an item for each piece that function calls have in flight. Threads share it."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the settings alone. A copy makes connections of its own when it is first used."""
        copied = ("endpoint", "is_open", "is_in_worker", "reconnect_timeout")
        state = {name: value for name, value in vars(self).items() if name in copied}
        return type(self), (), state | {"_is_copy": True}

    def __del__(self) -> None:
        if self._is_copy:  # A handle that was copied alone has no client that would close it.
            self.close()

    def acquire(self) -> Connection:
        """Return a connection for a call. The caller must `release` it."""
        if not self.is_open:
            raise InvalidArgument("the client is not open: call open(), or use it in a with block")
        return self._connection_for_call()

    async def reach(self) -> None:  # noqa: B027
        """Connect to a remote endpoint, in a transport whose `acquire` may not block for that."""

    @abc.abstractmethod
    def _connection_for_call(self) -> Connection: ...

    @abc.abstractmethod
    def release(self, connection: Connection) -> None: ...

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    async def blocking(self, function: Callable[[], T]) -> T:
        """Run a function that blocks for a short while."""

    @abc.abstractmethod
    async def shielded(self, work: Awaitable[T]) -> T:
        """Finish `work`, even in a cancelled task."""

    @abc.abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    async def perform(self, exchanges: Sequence[Exchange], *, hold: bool = False) -> Connection:
        """Keep the exchanges in flight together, until each has its answer.

        With `hold`, an exchange's first data counts as its answer, and the caller must release the
        connection that is returned.
        """
        rest = deque(exchanges)
        reconnect_timeout = math.inf if self.is_in_worker else self.reconnect_timeout
        if self.is_in_worker:
            for each in exchanges:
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
                    if reached or lost_at is None:
                        lost_at = now
                    if reached:
                        tries += 1
                    if now >= min(lost_at + reconnect_timeout, deadline) or tries >= _MAX_TRIES:
                        raise Unavailable(*error.args) from None
                await self._wait_for_the_node(now - lost_at)
        except BaseException:
            if lost_at is not None:  # The node may not have heard that they are no longer wanted.
                self._abandoned.extend(filter(None, (each.abandon_arguments() for each in rest)))
            raise

    async def _wait_for_the_node(self, waited_s: float) -> None:
        """Sleep until the next try, and for longer as the wait goes on."""
        seconds = min(0.01 + waited_s / 4, 0.25)
        self.away_s += seconds
        await self.sleep(seconds)

    async def _perform_on(self, connection: Connection, rest: deque[Exchange], hold: bool) -> None:
        """Work through `rest` on one connection, and remove each exchange as it is answered."""
        begun: list[Exchange] = []
        unsent = iter([*rest])
        try:
            while self._abandoned:
                with contextlib.suppress(IndexError):  # Another thread may have taken the last.
                    connection.begin(
                        operations.GIVE_UP.name, os.urandom(16), self._abandoned.popleft()
                    )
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
        """Send a request again and again, while the coordinator has lost its node for now."""
        since = time.monotonic()
        deadline = min(since + self.reconnect_timeout, exchange.deadline or math.inf)
        is_answered = False
        try:
            while exchange.is_to_repeat and (asked := time.monotonic()) < deadline:
                exchange.begin(connection)
                await exchange.finish(connection, until_data=hold)
                if exchange.is_to_repeat:
                    if exchange.deadline is None:  # Only the time between tries counts.
                        deadline += time.monotonic() - asked
                    await self._wait_for_the_node(time.monotonic() - since)
            is_answered = not isinstance(exchange.error, Unavailable)
        except ConnectionLost:
            is_answered = True  # It is not abandoned, since `perform` sends it again.
            raise
        finally:
            if not is_answered and (arguments := exchange.abandon_arguments()):
                self._abandoned.append(arguments)


def is_readable(fd: int, timeout: float) -> bool:
    """Wait up to `timeout` seconds for a descriptor to have data, and return whether it has."""
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(min(timeout, 1e6) * 1000))
