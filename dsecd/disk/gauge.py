"""Reads how much of the node's disk is free, and compares that with the reserve."""

import bisect
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path

from dsec.dsecd.common.board import Board, Figure
from dsec.lazyfs.cache import CacheDirectory

Amounts = tuple[float, float]
"""Bytes and entries. An index into it is called a kind."""
BYTES, ENTRIES = KINDS = (0, 1)

FULL = 1 / 16
"""Below this many reserves, a write may fail."""
STEP = 1 / 8
"""A change by this many reserves calls for a new measurement."""
_MAX_RESERVED = 2 << 30


def reserve_of(disk_bytes: int, reserve_mb: int | None) -> float:
    """Return the reserve in bytes: the configured one, or a default for a disk of that size."""
    return reserve_mb << 20 if reserve_mb else min(disk_bytes / 20, _MAX_RESERVED)


class _Peaks:
    """Remembers the most that has been free since any given moment, to within `precision`."""

    def __init__(self, precision: float) -> None:
        self._precision = precision
        self._times: list[float] = []
        self._amounts: list[float] = []  # each is less than the one before

    def add(self, moment: float, amount: float) -> None:
        while self._amounts and self._amounts[-1] <= amount:
            del self._times[-1], self._amounts[-1]
        if not self._amounts or amount < self._amounts[-1] - self._precision:
            self._times.append(moment)
            self._amounts.append(amount)

    def since(self, moment: float) -> float:
        index = bisect.bisect_left(self._times, moment)
        return self._amounts[index] if index < len(self._amounts) else 0


class DiskGauge:
    """Holds what the disk had free at the last look. Each process has one."""

    def __init__(
        self, directory: Path, reserve_mb: int | None, cache: CacheDirectory, board: Board
    ) -> None:
        self._cache_bytes = board[Figure.CACHE_BYTES]
        self._trims_cache = board.role.is_supervisor
        self._cache = cache if cache.path.stat().st_dev == directory.stat().st_dev else None
        self._directory = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        disk = os.statvfs(directory)
        size = max(1, disk.f_blocks * disk.f_frsize)
        reserve = reserve_of(size, reserve_mb)
        self.reserve: Amounts = (reserve, min(disk.f_files * reserve / size, reserve / 4096))
        self._peaks = [_Peaks(each * STEP) for each in self.reserve]
        self.look()

    def look(self) -> float:
        """Read the disk anew, with one system call, and return `level`."""
        disk = os.statvfs(self._directory)
        size = disk.f_bavail * disk.f_frsize
        entries = disk.f_favail if disk.f_files else math.inf
        self.free: Amounts = (size, entries)
        by_size = size / self.reserve[BYTES]
        by_entries = entries / self.reserve[ENTRIES] if self.reserve[ENTRIES] else math.inf
        self.scarcer_kind = BYTES if by_size <= by_entries else ENTRIES
        self.level = min(by_size, by_entries)
        """How many reserves are free, of the scarcer kind."""
        return self.level

    def remember(self) -> None:
        """Add the last look to those that `most_free` goes by."""
        for kind in KINDS:
            self._peaks[kind].add(time.time(), self.available(kind))

    def available(self, kind: int) -> float:
        """Return what is free plus the layer cache, whose growth must hide no sandbox's share."""
        if self._cache and self._trims_cache:
            self._cache_bytes.of_node = self._cache.last_used_bytes
        return self.free[kind] + (self._cache_bytes.of_node if kind == BYTES else 0)

    def most_free(self, created_at: float, free_at_start: Sequence[float], kind: int) -> float:
        """Return the most that has been `available` during a sandbox's life."""
        return max(free_at_start[kind], self._peaks[kind].since(created_at))

    def trim_cache(self) -> None:
        """Shrink the layer cache, if it is on this disk. This blocks."""
        if self._cache:
            self._cache.trim()
