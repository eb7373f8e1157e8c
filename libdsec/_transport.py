"""Carries a client's requests to its node, and sends them again if the node goes and comes back."""

import abc
import contextlib
import itertools
import math
import os
import select
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, TypeVar

from libdsec._connection import Call, Connection
from libdsec._endpoints import ConnectionLost, Endpoint
from libdsec._exchange import Exchange, shard_of
from libdsec.errors import DSecError, InvalidArgument, Unavailable
from libdsec.protocol import operations

T = TypeVar("T")

_BATCH = 4096
_MAX_REDIRECTS = 8
_MAX_TRIES = 1000  # A request that crashes the node must not do so for ever.


class _Batch:
    """The exchanges of one `perform` that go to the same shard."""

    def __init__(self, shard: int | None, exchanges: Sequence[Exchange]) -> None:
        self.shard = shard
        self.unanswered = deque(exchanges)
        self.connection: Connection | None = None
        """The connection that they are in flight on, which has yet to be released."""
        self.begun: list[Exchange] = []
        self.unsent: Iterator[Exchange] = iter(())

    def begin_more(self, count: int) -> None:
        assert self.connection
        for each in itertools.islice(self.unsent, count):
            each.begin(self.connection)
            self.begun.append(each)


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
    shard_count = 1
    """How many shards the node had when it last answered. If that is wrong, the node redirects."""
    _is_copy = False

    def __init__(self) -> None:
        self._abandoned: deque[dict[str, Any]] = deque()
        """The arguments of each `give_up` that is to be sent once there is a connection again."""
        self._giving_up: deque[tuple[Connection, Call, dict[str, Any]]] = deque()
        """Those that have been sent over a network, and may yet be lost with their connection."""
        self.content_sent: deque[int] = deque()
        """This has an item for each piece that function calls have in flight. Threads share it."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the settings alone. A copy makes connections of its own when it is first used."""
        return type(self), (), self._settings() | {"_is_copy": True}

    def _settings(self) -> dict[str, Any]:
        copied = ("endpoint", "is_open", "is_in_worker", "reconnect_timeout", "shard_count")
        return {name: value for name, value in vars(self).items() if name in copied}

    def __del__(self) -> None:
        if self._is_copy:  # A handle that was copied alone has no client that would close it.
            self.close()

    def acquire(self, shard: int | None = None) -> Connection:
        """Return a connection for a call. The caller must `release` it."""
        if not self.is_open:
            raise InvalidArgument("the client is not open: call open(), or use it in a with block")
        return self._connection_for_call(shard)

    async def reach(self, shard: int | None) -> None:  # noqa: B027
        """Connect to a remote endpoint, in a transport whose `acquire` may not block for that."""

    @abc.abstractmethod
    def _connection_for_call(self, shard: int | None) -> Connection: ...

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

    @abc.abstractmethod
    async def in_event_loop(self, work: Callable[["Transport"], Awaitable[T]]) -> T:
        """Run `work`, which may start tasks, and give it a transport that they can share."""

    async def perform(self, exchanges: Sequence[Exchange], *, hold: bool = False) -> Connection:
        """Keep the exchanges in flight together, until each has its answer.

        With `hold`, an exchange's first data counts as its answer, and the caller must release the
        connection that is returned.
        """
        if self.is_in_worker:
            for each in exchanges:
                each.deadline = None
        for _ in range(_MAX_REDIRECTS):
            batches = self._batches(exchanges)
            await self._finish_all(batches, hold)
            exchanges = [each for each in exchanges if each.is_redirected]
            for batch in batches:
                assert batch.connection
                connection = batch.connection
                if exchanges or not hold:
                    self.release(connection)
            if not exchanges:
                return connection
        raise Unavailable("the node's shards keep passing the request on")

    async def _finish_all(self, batches: list[_Batch], hold: bool) -> None:
        """Get all the batches' answers. If this raises, their connections have been released."""
        try:
            for batch in batches[1:]:  # The other shards work while we wait for the first.
                with contextlib.suppress(ConnectionLost):
                    await (await self._begin(batch)).flush()
            for batch in batches:
                await self._finish(batch, hold)
        except BaseException as error:
            for batch in batches:
                if connection := batch.connection:
                    # One shard's failure does not undo the answers that others have given.
                    if batch.unanswered or not isinstance(error, DSecError):
                        await connection.abandon([each.call for each in batch.begun if each.call])
                        self._note_unconfirmed_cancels(batch.begun, connection)
                    self.release(connection)
            raise

    def _note_unconfirmed_cancels(self, cancelled: list[Exchange], connection: Connection) -> None:
        """Give up later what a remote node would else keep, if the CANCEL has not reached it."""
        if self.endpoint.is_remote:
            unsure = (x for x in cancelled if x.call and connection.is_unanswered(x.call))
            self._abandoned.extend(filter(None, (each.abandon_arguments() for each in unsure)))

    def _queue_lost_give_ups(self) -> None:
        for _ in range(len(self._giving_up)):
            with contextlib.suppress(IndexError):  # Another thread may have taken the last.
                connection, call, arguments = sent = self._giving_up.popleft()
                if connection.is_unanswered(call) and connection.failure:
                    self._abandoned.append(arguments)
                elif connection.is_unanswered(call):
                    self._giving_up.append(sent)

    def _batches(self, exchanges: Sequence[Exchange]) -> list[_Batch]:
        by_shard: dict[int | None, list[Exchange]] = {}
        for each in exchanges:
            by_shard.setdefault(each.shard(self.shard_count), []).append(each)
        return [*itertools.starmap(_Batch, by_shard.items())] or [_Batch(None, ())]

    async def _begin(self, batch: _Batch) -> Connection:
        """Post a batch's requests on a connection that it then holds."""
        batch.connection = connection = self.acquire(batch.shard)
        batch.begun = []
        self._queue_lost_give_ups()
        for _ in range(len(self._abandoned)):
            with contextlib.suppress(IndexError):  # Another thread may have taken the last.
                await self._give_up(self._abandoned.popleft(), connection)
        batch.unsent = iter([*batch.unanswered])
        batch.begin_more(_BATCH)
        return connection

    async def _give_up(self, arguments: dict[str, Any], at_hand: Connection) -> None:
        """Send a `give_up` to its shard, and do not wait for the answer."""
        request_id = os.urandom(16)
        shard = shard_of(operations.GIVE_UP, request_id, arguments, self.shard_count)

        def post(connection: Connection) -> None:
            call = connection.begin(operations.GIVE_UP.name, request_id, arguments)
            if self.endpoint.is_remote:
                self._giving_up.append((connection, call, arguments))

        if shard == at_hand.shard:
            post(at_hand)
            return
        try:
            if self.endpoint.is_remote:
                await self.reach(shard)
            connection = self.acquire(shard)
        except ConnectionLost:
            self._abandoned.append(arguments)
            return
        try:
            post(connection)
            await connection.flush()
        finally:
            self.release(connection)

    async def _finish(self, batch: _Batch, hold: bool) -> None:
        """Get a batch's answers, on however many connections that takes."""
        rest = batch.unanswered
        reconnect_timeout = math.inf if self.is_in_worker else self.reconnect_timeout
        deadline = max((each.deadline or math.inf for each in rest), default=0)
        tries = 0
        lost_at = None
        try:
            while True:
                connection = None
                try:
                    if self.is_open and self.endpoint.is_remote:
                        await self.reach(batch.shard)
                    connection = batch.connection or await self._begin(batch)
                    return await self._work_through(batch, connection, hold)
                except ConnectionLost as error:
                    if connection:
                        batch.connection = None
                        self.release(connection)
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

    async def _work_through(self, batch: _Batch, connection: Connection, hold: bool) -> None:
        """Wait for each of a batch's answers in turn, on one connection."""
        rest = batch.unanswered
        while rest:
            await rest[0].finish(connection, until_data=hold)
            if rest[0].is_to_repeat:
                await self._repeat(rest[0], connection, hold)
            rest.popleft()
            if rest:
                batch.begin_more(1)
        if connection.was_greeted:
            self.shard_count = connection.shard_count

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
