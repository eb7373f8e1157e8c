"""Turns SIGINT, SIGTERM and SIGHUP into an exit with 128 + N, which unwinds and so cleans up."""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from types import FrameType

_stand_ins: list[Callable[[int], object]] = []


def _on_signal(number: int, frame: FrameType | None) -> None:
    if hasattr(signal, "SIGHUP"):
        # A terminal that closes and its shell each send one, which must not cut the clean-up short.
        signal.signal(signal.SIGHUP, lambda number, frame: None)
    leave = _stand_ins.pop() if _stand_ins else sys.exit
    leave(128 + number)


def install() -> None:
    """Handle those of the signals that the caller has not set to be ignored."""
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _on_signal)


@contextlib.contextmanager
def cancelling(cancel: Callable[[], object]) -> Iterator[None]:
    """Within the block, have the first signal call `cancel`, and exit when the block has ended.

    A handler can run at any line, and an exit from the middle of an event loop's own code breaks
    that loop. So `cancel` asks the loop to end its work. Each later signal raises SystemExit, which
    cuts short the step of the clean-up that is in progress.
    """
    exit_codes: list[int] = []

    def leave(exit_code: int) -> None:
        exit_codes.append(exit_code)
        cancel()

    _stand_ins.append(leave)
    try:
        yield
    finally:
        _stand_ins.clear()
    if exit_codes:
        sys.exit(exit_codes[0])
