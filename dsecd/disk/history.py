"""Remembers when the node's disk may have harmed sandboxes, so that faults can be attributed.

The last time for which the disk was full is also stored, for a later daemon.
"""

import contextlib
import math
import os
import struct
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

FULL_CAUSE = "the node ran out of disk space"
FROZEN_CAUSE = "the sandbox was frozen while the node looked for what was filling its disk"
_FILE_NAME = "disk-history"
_FORMAT = 1
_LAYOUT = struct.Struct("<Qdd")
"""The format, when the disk last became full, and when that ended."""
_MAX_REMEMBERED = 1000


@dataclass(slots=True)
class Episode:
    """An interval, on the monotonic clock, in which sandboxes may have been harmed."""

    cause: str
    start: float
    end: float
    responsible: set[str] = field(default_factory=set)
    """The ids of the sandboxes that brought it about. For them it is no fault of the platform."""
    only: set[str] | None = None
    """The ids of the sandboxes that it touched, if it did not touch them all."""


class DiskHistory:
    """Lists the episodes so far. Its file is written in place, which works on a full disk."""

    def __init__(self, directory: Path) -> None:
        self._episodes = deque[Episode](maxlen=_MAX_REMEMBERED)
        self._path = directory / _FILE_NAME
        self._full: Episode | None = None
        with contextlib.suppress(OSError, struct.error):  # there is none yet
            self._load(*_LAYOUT.unpack(self._path.read_bytes()))
        self._save()

    def _load(self, version: int, full_at: float, full_until: float) -> None:
        """Restore the stored episode, unless it lies in the future, as after a reboot."""
        if version == _FORMAT and full_until <= time.monotonic():
            self._full = self.add(FULL_CAUSE, full_at, full_until)

    def _save(self) -> None:
        full = (self._full.start, self._full.end) if self._full else (math.inf, math.inf)
        with (
            contextlib.suppress(OSError),  # the disk was full before the file was made
            open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb", 0) as file,
        ):
            file.write(_LAYOUT.pack(_FORMAT, *full))

    def add(self, cause: str, start: float, end: float, only: set[str] | None = None) -> Episode:
        episode = Episode(cause, start, end, only=only)
        self._episodes.append(episode)
        return episode

    def note_full(self, start: float, end: float) -> None:
        """Record that the disk was full within an interval, which may continue the last one."""
        if self._full and self._full.end >= start:
            self._full.end = end
        else:
            self._full = self.add(FULL_CAUSE, start, end)
        self._save()

    def since(self, moment: float) -> list[Episode]:
        """Return the episodes that ended at that moment or later."""
        return [each for each in self._episodes if each.end >= moment]
