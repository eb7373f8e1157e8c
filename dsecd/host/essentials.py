"""Notices when something that a node cannot do without has been taken away from under it."""

import os
from collections.abc import Iterable
from pathlib import Path

import trio

_INTERVAL_S = 2


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_dev, status.st_ino


async def wait_for_a_loss(paths: Iterable[Path]) -> Path:
    """Return the first of these files to be removed or replaced.

    A daemon holds on to the ones that it found at its start, so only a new daemon can mend that.
    """
    at_the_start = {path: _identity(path) for path in paths}
    while True:
        await trio.sleep(_INTERVAL_S)
        for path, identity in at_the_start.items():
            try:
                if identity is None or _identity(path) != identity:
                    return path
            except OSError:  # It may only be that the host is short of memory.
                continue
