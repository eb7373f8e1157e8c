"""Finds out whether the store is down, so that work which can do without it need not wait."""

import contextlib
import logging
from collections.abc import Awaitable, Callable

import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.lazyfs.store.objects import MARKER, Objects
from libdsec.errors import Unavailable

log = logging.getLogger("dsec.store")

_SUSPICIOUS_AFTER_S = 1
_PROBE_TIMEOUT_S = 2
_PROBE_INTERVAL_S = 0.5
_MAX_STUCK_PROBES = 16


class OutageWatch:
    """Probes the store when a call is slow or has failed, and from then on until it answers.

    A probe asks for the store's marker. So a healthy store that is slow over one key, or that makes
    a caller wait for a `gc`, does not count as down.
    """

    def __init__(self, objects: Objects, nursery: trio.Nursery) -> None:
        self.is_down = False
        self._objects = objects
        self._nursery = nursery
        # Its own threads, so that a probe does not queue behind a busy store's other calls.
        self._threads = trio.CapacityLimiter(_MAX_STUCK_PROBES)
        self._verdict: trio.Event | None = None
        self._began_at: dict[trio.CancelScope, float] = {}
        """The work that an outage would cancel, the oldest first."""
        self._is_timer_running = False

    async def _answers(self) -> bool:
        with trio.move_on_after(_PROBE_TIMEOUT_S), contextlib.suppress(OSError, Unavailable):
            return await run_blocking(
                self._objects.exists, MARKER, abandon_on_cancel=True, limiter=self._threads
            )
        return False

    async def _probe(self, verdict: trio.Event) -> None:
        self.is_down = not await self._answers()
        verdict.set()
        if self.is_down:
            log.warning("the store is away; images that are wholly cached can still be used")
            while not await self._answers():
                await trio.sleep(_PROBE_INTERVAL_S)
            self.is_down = False
            log.info("the store is back")
        self._verdict = None

    async def check(self) -> bool:
        """Return whether the store is down. Concurrent callers share one probe."""
        if self._verdict is None:
            self._verdict = trio.Event()
            self._nursery.start_soon(self._probe, self._verdict)
        await self._verdict.wait()
        return self.is_down

    async def run_unless_down(self, work: Callable[[], Awaitable[object]]) -> bool:
        """Run `work`, which uses the store, and return True.

        In an outage, skip or cancel the work, and return False.
        """
        if self.is_down:
            return False
        if not self._is_timer_running:
            self._is_timer_running = True
            self._nursery.start_soon(self._cancel_work_in_an_outage)
        with trio.CancelScope() as scope:
            self._began_at[scope] = trio.current_time()
            try:
                await work()
                return True
            except Unavailable:
                if not await self.check():
                    raise
            finally:
                self._began_at.pop(scope, None)
        return False

    async def _cancel_work_in_an_outage(self) -> None:
        """Probe the store for as long as any work is slow. One task serves a whole burst."""
        while self._began_at:
            suspicious_at = next(iter(self._began_at.values())) + _SUSPICIOUS_AFTER_S
            if trio.current_time() < suspicious_at:
                await trio.sleep_until(suspicious_at)
            elif await self.check():
                for scope in self._began_at:
                    scope.cancel()
                self._began_at.clear()
            else:
                await trio.sleep(_SUSPICIOUS_AFTER_S)
        self._is_timer_running = False
