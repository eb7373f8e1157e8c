"""Notices when something that a node cannot do without has been taken away from under it."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

import trio

_INTERVAL_S = 2


class Essentials:
    """The files and directories that a daemon has found at its start, and goes on relying on.

    They are held open, since an overlay can otherwise give a directory another inode number.
    """

    def __init__(self, paths: Iterable[Path], cleanups: contextlib.ExitStack) -> None:
        self._at_the_start: dict[Path, os.stat_result] = {}
        for path in paths:
            fd = os.open(path, os.O_PATH)
            cleanups.callback(os.close, fd)
            self._at_the_start[path] = os.fstat(fd)

    def _is_lost(self, path: Path) -> bool:
        try:
            return not os.path.samestat(os.stat(path), self._at_the_start[path])
        except OSError as error:  # Any other error may only be the host's shortage of memory.
            return isinstance(error, FileNotFoundError | NotADirectoryError)

    def loss(self) -> str | None:
        """Say which of them has been removed or replaced, or return None if none has."""
        lost = next(filter(self._is_lost, self._at_the_start), None)
        return f"{lost} has been removed or replaced" if lost else None

    async def wait_for_a_loss(self) -> str:
        while not (loss := self.loss()):
            await trio.sleep(_INTERVAL_S)
        return loss
