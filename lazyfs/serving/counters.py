"""Numbers that the server keeps in shared memory, so that the daemon reads them at no cost."""

import enum
import mmap
import os
from bisect import bisect_left

LATENCY_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)


class Counter(enum.IntEnum):
    """The position of each number in the shared page."""

    LAST_FAILURE = 0
    """When a read last failed, on the monotonic clock."""
    HITS = 1
    MISSES = 2
    FAILED_READS = 3
    FETCHED_BYTES = 4
    FETCH_ERRORS = 5
    CORRUPT_CHUNKS = 6
    FETCH_SECONDS = 7
    FIRST_BUCKET = 8
    LAST_STALL = 32
    """When a long wait for the store, or a stall of the server itself, last ended."""
    OLDEST_WAIT = 33
    """When the oldest read that is still waiting for the store began, or 0."""
    HEARTBEAT = 34
    """When the server last showed that it runs. A server of the first release leaves it at 0."""
    DIRECT_HITS = 35
    """The hits that the threads in C count. HITS has only those that reached Python."""


class Counters:
    """A page of numbers that the layer server writes and the daemon reads."""

    def __init__(self, path: str | None = None) -> None:
        """Map the counters at `path`, or make new ones that another process finds through `fd`."""
        fd = os.open(path, os.O_RDWR) if path else os.memfd_create("dsec-counters")
        os.ftruncate(fd, mmap.PAGESIZE)
        self.values = memoryview(mmap.mmap(fd, mmap.PAGESIZE)).cast("d")
        self.fd = fd
        if path:
            os.close(fd)

    def add(self, counter: int, amount: float = 1) -> None:
        self.values[counter] += amount

    def note_fetch(self, size: int, seconds: float) -> None:
        self.add(Counter.FETCHED_BYTES, size)
        self.add(Counter.FETCH_SECONDS, seconds)
        self.add(Counter.FIRST_BUCKET + bisect_left(LATENCY_BUCKETS_S, seconds))
