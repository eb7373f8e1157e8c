"""Follows a sandbox's request to an upstream or the resolver, and records any outage that it meets.

A request that fails or is slow proves nothing, since the sandbox chose it. It counts only if a
probe fails while it lasts. It is then a delay if it is answered in the end, or else a failure.
"""

import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Protocol

import trio

from dsec.dsecd.gateway.outage_log import NetworkPart
from dsec.dsecd.gateway.probes import Probe

SLOW_S = 0.5
PROGRESS_BYTES = 64 << 10
"""A request is slow once it has waited `SLOW_S` for this much of its answer."""
_POLL_INTERVAL_S = 0.25
_VERDICT_LIFE_S = 1
_LONGEST_STALL_S = 15


class Outage(Exception):
    """A part of the platform has failed a request. The argument is the cause."""


class Wait:
    """One request's wait for a server. `probe` may change as the request goes from step to step."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.started_at = time.monotonic()
        self.cause: str | None = None
        """Why a probe failed while the request lasted, if one did."""
        self._waiting_since = self.started_at
        self._bytes = 0

    @property
    def waited_s(self) -> float:
        """How long it has gone without progress."""
        return time.monotonic() - self._waiting_since

    def count_progress(self, size: int) -> None:
        self.probe.bytes_served += size
        self.count_shared_progress(size)

    def count_shared_progress(self, size: int) -> None:
        """Count bytes that have come through the cache, and so say nothing of the server."""
        self._bytes += size
        if self._bytes >= PROGRESS_BYTES:
            self.note_progress()

    def note_progress(self) -> None:
        self._waiting_since = time.monotonic()
        self._bytes = 0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out time that is spent waiting for the sandbox."""
        waited_s = self.waited_s
        self._waiting_since = math.inf
        try:
            yield
        finally:
            self._waiting_since = time.monotonic() - waited_s

    async def check(self, since: float | None = None) -> str | None:
        """Return the cause if the server is failing, by a probe that is no older than `since`."""
        if self.cause is None:
            since = since or max(self.started_at, time.monotonic() - _VERDICT_LIFE_S)
            self.cause = await self.probe.failure_since(since) or self.cause
        return self.cause


class Waiter(Protocol):
    """What a wait needs of the sandbox whose request it is. `SandboxState` describes these."""

    doubts: set["WatchedWait"]

    def add_doubt(self, wait: "WatchedWait") -> None: ...

    def remove_doubt(self, wait: "WatchedWait") -> None: ...

    def start_task(self, work: Callable[..., Awaitable[object]], *arguments: object) -> None: ...

    def note_outage(
        self, part: NetworkPart, cause: str, start: float | None = None, *, is_delay: bool = False
    ) -> None: ...


class WatchedWait(Wait):
    """A wait on a sandbox's behalf. `server` names the server in the cause of an outage."""

    def __init__(
        self,
        probe: Probe,
        *,
        sandbox: Waiter,
        part: NetworkPart,
        server: str,
        has_given_up: Callable[[], bool],
    ) -> None:
        super().__init__(probe)
        self.is_answered = False
        """Whether the sandbox was still there for the last thing that was sent to it."""
        self._sandbox = sandbox
        self._part = part
        self._server = server
        self._has_given_up = has_given_up
        self._scope = trio.CancelScope()
        self._finished = trio.Event()
        self._is_recorded = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the request in the block, and break it off with Outage if it is of no more use."""
        self._sandbox.start_task(self._watch)
        try:
            with self._scope:
                yield
            if self._scope.cancelled_caught:
                raise Outage(self.cause)
        except Outage as outage:
            self.cause = str(outage)
            self.is_answered = False
            raise
        except trio.BrokenResourceError:
            self.is_answered = False
            raise
        finally:
            self._finished.set()
            self._record_if_over()

    async def check(self, since: float | None = None) -> str | None:
        if not self._finished.is_set():
            self._sandbox.add_doubt(self)
        return await super().check(since)

    def note_progress(self) -> None:
        """Record any delay so far, and start afresh, so that what follows is judged by itself."""
        super().note_progress()
        if self._is_recorded or (self in self._sandbox.doubts and self._has_given_up()):
            return
        if self.cause:
            self._record(is_delay=True)
        self.cause = None
        self.started_at = time.monotonic()
        self._sandbox.remove_doubt(self)

    async def judge(self) -> None:
        """Record what is known by the end of a probe. The daemon asks for this around a call."""
        await self.check()
        self._record_if_over()
        if self.cause and not self._is_recorded and self.waited_s > 0:
            self._record(is_delay=False)

    async def _watch(self) -> None:
        """Probe the server whenever the request is slow.

        This task outlasts the request if a probe does.
        """
        try:
            while not self._finished.is_set():
                if self.waited_s >= SLOW_S:
                    await self.check()
                self._record_if_over()
                with trio.move_on_after(_POLL_INTERVAL_S):
                    await self._finished.wait()
        finally:
            self._sandbox.remove_doubt(self)

    def _record_if_over(self) -> None:
        """Record the outage, if there is one, once the request has ended or should be ended."""
        if self.cause is None or self._is_recorded:
            return
        if self._finished.is_set():
            self._is_recorded = True
            self._record(is_delay=self.is_answered)
        elif self.waited_s >= _LONGEST_STALL_S or (self.waited_s > 0 and self._has_given_up()):
            self._is_recorded = True
            self._record(is_delay=False)
            self._scope.cancel()

    def _record(self, *, is_delay: bool) -> None:
        cause = f"{self._server} {'was slow' if is_delay else 'failed'}: {self.cause}"
        self._sandbox.note_outage(self._part, cause, self.started_at, is_delay=is_delay)
