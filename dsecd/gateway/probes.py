"""Probes are requests that the node picks, to see whether a server is down.

An outage earns a sandbox's command a retry, so nothing that a sandbox does may make a probe fail.
"""

import math
import time
from collections.abc import Awaitable, Callable

import trio

from dsec.dsecd.gateway import pumps

TIMEOUT_S = 2
_MIN_INTERVAL_S = 0.1
_LONGEST_COUNTED_ITERATION_S = 0.002

Check = Callable[[], Awaitable[str | None]]
"""A function that makes a request, and returns the cause if it has failed."""


class LoopClock(trio.abc.Instrument):
    """A clock that runs slow while the event loop is overloaded, as it is in a sandbox's flood.

    Time spent waiting for I/O counts, less what other threads computed meanwhile. The work between
    two such waits counts for little, however long it took.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._changed_at = time.monotonic()
        self._cpu_s: float | None = None

    def before_io_wait(self, timeout: float) -> None:
        now = time.monotonic()
        self.seconds += min(now - self._changed_at, _LONGEST_COUNTED_ITERATION_S)
        self._changed_at = now
        self._cpu_s = pumps.cpu_seconds_in_python() if timeout else None

    def after_io_wait(self, timeout: float) -> None:
        if self._cpu_s is not None:
            now, busy_s = time.monotonic(), pumps.cpu_seconds_in_python() - self._cpu_s
            # A wait that overran its timeout was a stall of the gateway itself.
            self.seconds += max(0.0, min(now - self._changed_at, timeout) - busy_s)
            self._changed_at = now


LOOP_CLOCK = LoopClock()


async def with_timeout(check: Check, cause_if_late: str) -> str | None:
    """Run a check for up to `TIMEOUT_S` on the loop's clock."""
    cause: str | None = cause_if_late
    deadline = LOOP_CLOCK.seconds + TIMEOUT_S

    async def run() -> None:
        nonlocal cause
        cause = await check()
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(run)
        while LOOP_CLOCK.seconds < deadline:
            await trio.sleep(0.1)
        nursery.cancel_scope.cancel()
    return cause


class Probe:
    """Runs one check at a time, and shares its verdict among all the requests that want one."""

    def __init__(self, check: Check) -> None:
        self.bytes_served = 0
        """How much the server has sent for the requests that this probe stands for."""
        self._check = check
        self._check_ended: trio.Event | None = None
        self._started_at = self._valid_until = -math.inf
        self._cause: str | None = None

    async def failure_since(self, moment: float) -> str | None:
        """Return the cause if the server fails, by a check that is no older than that moment."""
        while self._valid_until < moment:
            if self._check_ended is not None:
                await self._check_ended.wait()  # a lock would wake the waiters one by one
                continue
            self._check_ended = ended = trio.Event()
            try:
                await self._run()
            finally:
                self._check_ended = None
                ended.set()
        return self._cause

    async def _run(self) -> None:
        await trio.sleep(max(0.0, self._started_at + _MIN_INTERVAL_S - time.monotonic()))
        self._started_at = time.monotonic()
        self._cause = await self._check()
        # A success says nothing of a request that began later. A failure holds until its end.
        self._valid_until = time.monotonic() if self._cause else self._started_at
