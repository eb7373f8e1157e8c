"""Waits for a lock on a file for a limited time, which flock cannot do by itself."""

import contextlib
import fcntl
import time


def try_to_lock(fd: int, timeout_s: float) -> bool:
    """Take an exclusive lock, or return False if that takes over `timeout_s`. This blocks."""
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(0.01)
    return False
