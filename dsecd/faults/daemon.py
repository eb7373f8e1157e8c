"""The daemon's own absence, and its stalls, as a source of outages.

Sandboxes run on without the daemon, so these matter only to a command that waited for it: for more
of its input, or for its streamed output to be taken. aether measures that wait. The exception is a
sandbox that the daemon had frozen for a moment when it died, for a snapshot or a measurement.
"""

import math
import time
from collections import deque

from dsec.dsecd.faults.decision import LEAST_STALL_S, Work
from dsec.dsecd.faults.outages import Effect, Outage

_MAX_REMEMBERED = 1000


class DaemonSource:
    """Remembers when no daemon ran, and when this one's event loop stood still."""

    def __init__(self) -> None:
        self._polled_at = math.inf
        self._outages = deque[Outage](maxlen=_MAX_REMEMBERED)
        self._left_frozen: dict[str, Outage] = {}

    def poll(self) -> None:
        """Record a stall if the previous poll was long ago.

        Call this several times a second, from the moment that the daemon serves.
        """
        now = time.monotonic()
        before = self._polled_at
        if before == math.inf:  # how long the daemon was away is not known
            cause = "the command stopped waiting while the daemon was restarting"
            self._outages.append(Outage("daemon", cause, 0, now, Effect.STALLED))
        elif now - before >= LEAST_STALL_S:
            cause = "the daemon stalled while the command waited for it"
            self._outages.append(Outage("daemon", cause, before, now, Effect.STALLED))
        self._polled_at = now

    def note_left_frozen(self, sandbox_id: str) -> None:
        cause = "it was left frozen while the daemon was restarting"
        self._left_frozen[sandbox_id] = Outage("daemon", cause, 0, time.monotonic())

    def outages(self, sandbox_id: str, since: float, work: Work | None) -> list[Outage]:
        """Return the outages that the work waited through, and any that left the sandbox frozen."""
        found = self._waited_for_by(work) if work else []
        frozen = self._left_frozen.get(sandbox_id)
        if frozen and frozen.end >= since:
            found.append(frozen)
        return found

    def _waited_for_by(self, work: Work) -> list[Outage]:
        wait = work.waits.get("daemon")
        if wait is None or (not wait.seconds and wait.moved_on_at is None):
            return []
        self.poll()  # after a stall, this may run before the regular poll does
        return [*filter(work.overlaps, self._outages)]
