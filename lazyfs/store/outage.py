"""Finds out whether the store is down, so that work which can do without it need not wait."""

import contextlib
import logging
from collections.abc import Awaitable, Callable

import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.common.tasks import task_group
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

        async def cancel_in_an_outage() -> None:
            await trio.sleep(_SUSPICIOUS_AFTER_S)
            while not await self.check():
                await trio.sleep(_SUSPICIOUS_AFTER_S)
            nursery.cancel_scope.cancel()

        if self.is_down:
            return False
        is_done = False
        try:
            async with task_group() as nursery:
                nursery.start_soon(cancel_in_an_outage)
                await work()
                is_done = True
                nursery.cancel_scope.cancel()
        except Unavailable:
            if not await self.check():
                raise
        return is_done
