"""The limits on what one peer may have in flight, so that it cannot use up the daemon's memory."""

import math
from dataclasses import dataclass, field

from dsec.dsecd.core.budget import UnreadResults

MAX_CALLS = 1 << 16
MAX_REQUEST_BYTES = 1 << 30
MAX_BACKLOG_BYTES = 64 << 20


@dataclass
class Allowance:
    """Counts the calls in flight, and the bytes of their requests, against their limits.

    A local connection has its own. All connections of a worker or a remote client share one, and so
    do all calls that coordinators relay for a project.
    """

    calls: int
    request_bytes: int
    backlog_bytes: float = math.inf
    """How much may wait to be sent on each connection."""
    unread: UnreadResults = field(default_factory=UnreadResults)
    _used_calls: int = field(default=0, init=False)
    _used_bytes: int = field(default=0, init=False)

    @classmethod
    def for_local_client(cls) -> "Allowance":
        return cls(MAX_CALLS, MAX_REQUEST_BYTES, MAX_BACKLOG_BYTES)

    @classmethod
    def for_project(cls) -> "Allowance":
        return cls(4 * MAX_CALLS, MAX_REQUEST_BYTES)

    def fits(self, size: int) -> bool:
        """Return whether one more request, of that many bytes, is within the limits."""
        return self._used_calls < self.calls and self._used_bytes + size <= self.request_bytes

    def take(self, size: int) -> None:
        self._used_calls += 1
        self._used_bytes += size

    def give_back(self, size: int) -> None:
        self._used_calls -= 1
        self._used_bytes -= size
