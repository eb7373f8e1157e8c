"""Counts the requests and the endings that one process sees, for the node's metrics."""

import bisect
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from libdsec.results import SandboxInfo

BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30, 300, 3600)


@dataclass
class Counts:
    """What has happened in some span of time."""

    requests: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By operation and outcome."""
    durations: Counter[tuple[str, int]] = field(default_factory=Counter)
    """The same requests, by operation and by the index of the first bucket that they fit in."""
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """How long they took in all, by operation."""
    endings: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By reason and fault."""

    def add(self, other: "Counts") -> None:
        self.requests += other.requests
        self.durations += other.durations
        self.endings += other.endings
        for operation, seconds in other.seconds.items():
            self.seconds[operation] += seconds


class Metrics:
    """Gathers counts until they are taken. It counts nothing unless the node serves metrics."""

    def __init__(self, *, is_on: bool) -> None:
        self._is_on = is_on
        self._counts = Counts()

    def request(self, operation: str, outcome: str, seconds: float) -> None:
        """Count a finished request. `outcome` is "ok" or its error's type."""
        if self._is_on:
            self._counts.requests[operation, outcome] += 1
            self._counts.durations[operation, bisect.bisect_left(BUCKETS_S, seconds)] += 1
            self._counts.seconds[operation] += seconds

    def ended(self, info: SandboxInfo) -> None:
        if self._is_on:
            self._counts.endings[str(info.reason), str(info.fault)] += 1

    def take(self) -> Counts:
        """Return what has been counted since the last call."""
        counts, self._counts = self._counts, Counts()
        return counts
