"""What every adapter does so that no reward counts after a fault of the platform."""

import contextlib
from collections.abc import Collection, Iterator

from libdsec.errors import DSecError, SandboxLost, Unavailable
from libdsec.results import PlatformFault, SandboxInfo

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
