"""The link of a sandbox that has a key. Its calls name their run, so the node can replay them."""

import itertools
import os
import threading
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from libdsec import credentials
from libdsec._connection import Connection
from libdsec._exchange import Exchange
from libdsec._link import Link

T = TypeVar("T")

# More than the node keeps for a sandbox, since its forks and graders share the link.
_MAX_LATER_COUNT, _MAX_LATER_BYTES = 2048, 768 << 10


class ScriptedLink(Link):
    is_scripted = True

    def __init__(self, link: Link, secrets: Sequence[str], create_arguments: object = None) -> None:
        self._link = link
        self._run = (os.urandom(16), [*secrets])
        # The node forgets a sandbox's credentials when it ends, and needs them for a replay.
        self._given_at_create = {each.value for each in credentials.find(create_arguments)}
        self._given_later: list[str] = []
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy goes on with the same run."""
        names = ("_run", "_given_at_create", "_given_later")
        return type(self), (self._link, ()), {name: getattr(self, name) for name in names}

    @property
    def unscripted(self) -> Link:
        return self._link

    def _extended(self, arguments: dict[str, Any]) -> dict[str, Any]:
        given = [each.value for each in credentials.find(arguments)]
        with self._lock:
            if given:
                newest_first = dict.fromkeys([*given, *self._given_later])
                later = [each for each in newest_first if each not in self._given_at_create]
                sizes = itertools.accumulate(map(len, later[:_MAX_LATER_COUNT]))
                self._given_later = later[: sum(size <= _MAX_LATER_BYTES for size in sizes)]
            values = [*self._given_at_create, *self._given_later]
        return arguments | {"run": (*self._run, values) if values else self._run}

    @property
    def is_open(self) -> bool:  # type: ignore[override]
        return self._link.is_open

    async def perform(self, exchanges: Sequence[Exchange], *, hold: bool = False) -> Connection:
        return await self._link.perform(exchanges, hold=hold)

    def _connection_for_call(self) -> Connection:
        return self._link.acquire()

    def release(self, connection: Connection) -> None:
        self._link.release(connection)

    def close(self) -> None:
        self._link.close()

    async def blocking(self, function: Callable[[], T]) -> T:
        return await self._link.blocking(function)

    async def shielded(self, work: Awaitable[T]) -> T:
        return await self._link.shielded(work)

    async def sleep(self, seconds: float) -> None:
        await self._link.sleep(seconds)


def is_preemption(error: object) -> bool:
    """A cancellation, or an exit by a signal: not the script's own failure."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_preemption, error.exceptions))
    return isinstance(error, BaseException) and not isinstance(error, Exception)
