"""What every adapter does so that no reward counts after a fault of the platform."""

import contextlib
import logging
import random
import time
from collections.abc import Collection, Iterator

from libdsec.errors import DSecError, SandboxLost, Unavailable
from libdsec.results import PlatformFault, SandboxInfo

log = logging.getLogger("libdsec.adapters")

_FIRST_DELAY_S = 0.1
_LONGEST_DELAY_S = 5.0
LEAST_OUTAGE_S = 1.0
"""An episode that times out on the client is void if it has waited this long for its node."""


def check_sandbox(info: SandboxInfo, what: str, excused: Collection[PlatformFault] = ()) -> None:
    """Raise a retryable error if the platform has lost the sandbox, or a fault has touched it.

    `what` names the sandbox in the message.
    """
    if info.fault == "platform":
        raise SandboxLost(f"{what} was lost: {info.reason}", info.reason or "lost")
    for fault in info.platform_faults:
        if fault not in excused:
            raise Unavailable(f"a fault of the platform has touched {what}: {fault.cause}")


class FirstFault:
    """Keeps the first retryable error of an episode, since frameworks and agents catch errors.

    A sandbox's `platform_faults` is not enough, because it lacks what the node never saw, such as a
    call that could not reach it.
    """

    def __init__(self) -> None:
        self.error: DSecError | None = None

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Raise the error that is kept. If there is none, run the block, and keep its error."""
        if self.error:
            raise self.error
        try:
            yield
        except DSecError as error:
            if error.retryable and not self.error:
                self.error = error
            raise


class Retries:
    """Paces the tries of one sample, until `max_wait_s` after its first retryable error."""

    def __init__(self, max_wait_s: float) -> None:
        self._max_wait_s = max_wait_s
        self._deadline: float | None = None
        self._delay_s = _FIRST_DELAY_S

    def delay_after(self, error: DSecError) -> float:
        """Return how long to wait before the next try, or raise the error if there is none."""
        if not error.retryable:
            raise error
        if self._deadline is None:
            self._deadline = time.monotonic() + self._max_wait_s
            log.warning("DSec cannot run a sample now, and it will be tried again: %s", error)
        left_s = self._deadline - time.monotonic()
        if left_s <= 0:
            raise error
        delay_s = self._delay_s * random.SystemRandom().uniform(0.5, 1)
        self._delay_s = min(2 * self._delay_s, _LONGEST_DELAY_S)
        return min(delay_s, left_s)
