"""Decides after each failed attempt whether to try again, and in the end whose fault it was."""

import time

import trio

from dsec.dsecd.gateway.services.client import Failure, Invalid
from dsec.dsecd.gateway.services.health import Health
from dsec.dsecd.gateway.waits import Outage, Wait
from libdsec.http_server import HttpError

_PAUSES_S = (0.1, 0.3, 0.8, 1.8)
FIRST_TIMEOUT_S = 10
_TIMEOUTS_S = (FIRST_TIMEOUT_S, 30, 120)
_LONGEST_THROTTLING_S = 120


class Retries:
    """The attempts that have been made for one request since it last made progress."""

    def __init__(self, health: Health, wait: Wait) -> None:
        self._health = health
        self._wait = wait
        self._failures = self._timeouts = 0
        self._began_at = self._attempted_at = time.monotonic()

    async def begin_attempt(self) -> float:
        """Wait until an attempt may begin, and return its timeout in seconds."""
        await self._health.wait_while_quiet()
        self._attempted_at = time.monotonic()
        return _TIMEOUTS_S[self._timeouts]

    async def after(self, failure: Failure, *, is_offered: bool = False) -> None:
        """Return when it is time to try again, or else raise Outage or HttpError.

        `is_offered` says that the upstream itself has offered the URL, and that the sandbox has
        added nothing to the request. Such a request needs no probe to fail with it.
        """
        is_down = await self._wait.check(time.monotonic())
        is_throttled = self._health.throttled_at >= self._attempted_at
        if is_throttled and time.monotonic() < self._began_at + _LONGEST_THROTTLING_S:
            return
        self._failures += 1
        if failure.timed_out:
            self._timeouts += 1
        if isinstance(failure, Invalid) and self._failures > 1 and not is_down:
            raise HttpError(404, "not found")  # the name is that of some other page
        if self._failures <= len(_PAUSES_S) and self._timeouts < len(_TIMEOUTS_S):
            await trio.sleep(_PAUSES_S[self._failures - 1])
        elif is_down or (is_offered and not is_throttled):
            raise Outage(str(failure))
        else:
            raise HttpError(502, str(failure))
