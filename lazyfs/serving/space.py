"""Keeps the cache within its limit, by evicting unused files and then chunks of those in use."""

import threading
import time
from collections import deque
from typing import Protocol

from dsec.lazyfs.cache import CacheDirectory
from dsec.lazyfs.store.index import Index

SWEEP_STEP = 64
"""The number of chunks that one call of `sweep` looks at."""
_FULL_PAUSE_S = 0.5


class Evictable(Protocol):
    """A file of the cache that is in use, and from which single chunks can be evicted."""

    index: Index

    def sweep(self) -> int:
        """Evict those of the next few chunks that were not read lately. Return the bytes freed."""


class Space:
    """Hands out the cache's space to the open layers. Any thread may call it, and may block."""

    def __init__(self, directory: CacheDirectory) -> None:
        self.directory = directory
        self._lock = threading.Lock()
        self._files: deque[Evictable] = deque()
        self._reserved_bytes = 0
        self._unwritten_bytes = 0
        """What has been taken, and may not be on the disk yet."""
        self._full_until = 0.0

    def add(self, file: Evictable) -> None:
        with self._lock:
            self._files.append(file)

    def remove(self, file: Evictable) -> None:
        with self._lock:
            self._files.remove(file)

    def take(self, size: int, may_exceed: bool) -> bool:
        """Reserve `size` bytes of the cache, evicting if need be, and return whether they fit.

        With `may_exceed` they always do. If they do, call `note_written` afterwards. Other
        processes may write there too, so the cache is measured again after each twentieth of its
        limit.
        """
        with self._lock:
            if self._reserved_bytes < size and time.monotonic() > self._full_until:
                step = max(size, min(self.directory.limits.most_bytes // 20, 256 << 20))
                unwritten = self._unwritten_bytes
                available = self.directory.free_space(step + unwritten) - unwritten
                self._reserved_bytes = min(step, available + self._evict_chunks(step - available))
                if self._reserved_bytes < size:
                    self._full_until = time.monotonic() + _FULL_PAUSE_S
            if self._reserved_bytes < size and not may_exceed:
                return False
            self._reserved_bytes -= size
            self._unwritten_bytes += size
            return True

    def note_written(self, size: int) -> None:
        with self._lock:
            self._unwritten_bytes -= size

    def _evict_chunks(self, wanted: int) -> int:
        """Evict chunks of layers that are in use, and return the number of bytes freed.

        This is the clock algorithm: a chunk that has been read is passed over once.
        """
        freed = 0
        longest = max((len(file.index) for file in self._files), default=0)
        for _ in range(2 * (longest // SWEEP_STEP + 1) * len(self._files)):
            if freed >= wanted:
                break
            self._files.rotate()
            freed += self._files[0].sweep()
        return freed
