"""Records when each layer's reads failed or stalled, so that no command is blamed for that."""

import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from dsec.lazyfs.serving.counters import Counter, Counters

_MAX_SPANS = 1000
_MERGE_WITHIN_S = 0.25
# The store caused a wait if a request to it takes this long, and all of them bring this little.
# Otherwise the store or the server is only busy, as an agent could make it.
LEAST_SLOW_S = 0.25
_BUSY_BYTES_PER_S = 10e6
_LEAST_STALL_S = 1.0
"""A store that keeps one read waiting this long has stalled, and so has a server that pauses."""
_BEATS_IN_A_STALL = 5
_HEARTBEAT_INTERVAL_S = _LEAST_STALL_S / _BEATS_IN_A_STALL

Row = tuple[str, str, str, float, float]
"""An outage as the daemon gets it: the part, the effect, the cause, the start and the end."""


@dataclass
class _Span:
    start: float
    end: float
    cause: str = ""


@dataclass(eq=False)
class Wait:
    """One read's wait for a chunk from the store."""

    start: float
    fetched_before: float
    has_failed: bool = False
    has_met_a_stall: bool = False
    """Whether the store stalled during it, however much it brought before or afterwards."""


def _append(spans: deque[_Span], new: _Span, merge_within_s: float) -> None:
    while spans and new.start <= spans[-1].end + merge_within_s:
        new.start = min(new.start, spans.pop().start)
    spans.append(new)


class OutageLog:
    """The periods in which the store or the layer server failed, stalled or was slow.

    The daemon asks for them when it attributes a fault. Times are on the monotonic clock.
    """

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._failures = defaultdict[str, deque[_Span]](deque)
        self._slow = defaultdict[str, deque[_Span]](lambda: deque(maxlen=_MAX_SPANS))
        self._own_stalls = deque[_Span](maxlen=_MAX_SPANS)
        self._stalls = defaultdict[str, deque[_Span]](lambda: deque(maxlen=_MAX_SPANS))
        self._waits: dict[Wait, str] = {}
        self._requests: dict[object, float] = {}
        self._last_slow_answer = self._recovered_at = 0.0
        self._fetched_at_beats = deque[tuple[float, float]](maxlen=_BEATS_IN_A_STALL + 1)
        counters.values[Counter.HEARTBEAT] = time.monotonic()

    def run_heartbeat(self) -> None:
        """Show the daemon that the server runs, and note when it did not.

        Run this in a thread of its own. A flood of reads can hold up the event loop, and an agent
        could cause that.
        """
        while True:
            time.sleep(_HEARTBEAT_INTERVAL_S)
            self.beat()

    def beat(self) -> None:
        """Make one heartbeat, and look for a stall of the server or of the store."""
        values = self._counters.values
        before = values[Counter.HEARTBEAT]
        now = time.monotonic()
        if now - before >= _LEAST_STALL_S:
            self._own_stalls.append(_Span(before, now))
            values[Counter.LAST_STALL] = now
        values[Counter.HEARTBEAT] = now
        self._mark_stalled_waits(now)

    def _mark_stalled_waits(self, now: float) -> None:
        """Mark the waits that the store has kept up through the last few beats.

        A store that recovers delivers its backlog at once. Over a whole wait, it can then seem to
        have been merely busy.
        """
        self._fetched_at_beats.append((now, self._counters.values[Counter.FETCHED_BYTES]))
        since, fetched_before = self._fetched_at_beats[0]
        if now - since >= _LEAST_STALL_S and self._is_store_slow(since, fetched_before, now):
            for wait in self._waits.copy():
                if wait.start <= since:
                    wait.has_met_a_stall = True

    def note_failure(self, digest: str, cause: str) -> bool:
        """Record a failed read, and return whether it begins a new run of failures.

        Call this before the read is answered.
        """
        now = self._counters.values[Counter.LAST_FAILURE] = time.monotonic()
        self._counters.add(Counter.FAILED_READS)
        spans = self._failures[digest]
        span = _Span(now, now, cause)
        _append(spans, span, _MERGE_WITHIN_S)
        if len(spans) > _MAX_SPANS:  # the oldest are merged, so that none is missed
            start = spans.popleft().start
            spans[0].start = start
        return span.start == now

    @contextlib.contextmanager
    def store_request(self) -> Iterator[None]:
        """Time one request to the store. Use this in the thread that makes the request."""
        token = object()
        self._requests[token] = began = time.monotonic()
        try:
            yield
        finally:
            if (now := time.monotonic()) > began + LEAST_SLOW_S:
                self._last_slow_answer = now
            del self._requests[token]

    def _is_store_slow(self, since: float, fetched_before: float, now: float) -> bool:
        fetched = self._counters.values[Counter.FETCHED_BYTES] - fetched_before
        seconds = now - since
        if seconds < LEAST_SLOW_S or fetched > seconds * _BUSY_BYTES_PER_S:
            return False
        oldest = min(self._requests.copy().values(), default=now)
        return now > oldest + LEAST_SLOW_S or self._last_slow_answer > since

    def _is_caused_by_store(self, wait: Wait, now: float) -> bool:
        if wait.has_failed or wait.has_met_a_stall:
            return True
        return self._is_store_slow(wait.start, wait.fetched_before, now)

    @contextlib.contextmanager
    def waiting(self, digest: str) -> Iterator[Wait]:
        """Time one read's wait, and record it as an outage if the store caused it."""
        wait = Wait(time.monotonic(), self._counters.values[Counter.FETCHED_BYTES])
        self._waits[wait] = digest
        self._publish_oldest_wait()
        try:
            yield wait
        finally:
            now = time.monotonic()
            if self._is_caused_by_store(wait, now):
                _append(self._slow[digest], _Span(wait.start, now), 0)
                if now - wait.start >= _LEAST_STALL_S:
                    self._recovered_at = self._end_of_stall(wait.start, now)
                    _append(self._stalls[digest], _Span(wait.start, self._recovered_at), 0)
                self._counters.values[Counter.LAST_STALL] = now
            del self._waits[wait]
            self._publish_oldest_wait()

    def _end_of_stall(self, start: float, now: float) -> float:
        """Return when a stall ended, which is when the first read that it held up ended.

        The other reads that it held up end later, one after another.
        """
        is_backlog = start < self._recovered_at and now - self._recovered_at < _LEAST_STALL_S
        return self._recovered_at if is_backlog else now

    def _publish_oldest_wait(self) -> None:
        oldest = next(iter(self._waits), None)
        self._counters.values[Counter.OLDEST_WAIT] = oldest.start if oldest else 0

    def outages(self, digests: list[str], since: float) -> list[Row]:
        """Return the outages that affect these layers, and that ended at or after `since`."""
        now = time.monotonic()
        waiting = [
            _Span(wait.start, now)
            for wait, digest in self._waits.items()
            if digest in digests and self._is_caused_by_store(wait, now)
        ]
        slow = [span for digest in digests for span in self._slow.get(digest, ())] + waiting[:1]
        stalled = [span for digest in digests for span in self._stalls.get(digest, ())]
        if waiting and now - (oldest := waiting[0].start) >= _LEAST_STALL_S:
            stalled.append(_Span(oldest, self._end_of_stall(oldest, now)))

        def rows(part: str, effect: str, cause: str, spans: Iterable[_Span]) -> list[Row]:
            return [(part, effect, cause, x.start, x.end) for x in spans if x.end >= since]

        found = []
        for digest in digests:
            for span in self._failures.get(digest, ()):
                cause = f"a read of the layer {digest[:19]} failed: {span.cause}"
                found += rows("store", "failed", cause, [span])
        found += rows("store", "stalled", "its layers waited for a store that had stalled", stalled)
        found += rows("store", "slow", "its layers waited for a store that was slow", slow)
        own = self._own_stalls.copy()
        # A command that has stood still may yet fail for the time that it has lost.
        for effect in ("stalled", "slow"):
            found += rows("layer_server", effect, "the layer server stopped answering", own)
        return found
