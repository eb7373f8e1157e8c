"""The daemon's own absence, and its stalls, as a source of outages.

Sandboxes run on without the daemon, so these matter only to a command that waited for it: for more
of its input, or for its streamed output to be taken. aether measures that wait.
"""

import math
import time
from collections import deque

from dsec.dsecd.faults.decision import LEAST_STALL_S, Work
from dsec.dsecd.faults.outages import Effect, Outage

_MOST_REMEMBERED = 1000


class DaemonSource:
    """Remembers when no daemon ran, and when this one's event loop stood still."""

    def __init__(self) -> None:
        self._looked_at = math.inf
        self._outages = deque[Outage](maxlen=_MOST_REMEMBERED)

    def look(self) -> None:
        """Call this several times a second, from the moment that the daemon serves."""
        now, before = time.monotonic(), self._looked_at
        if before == math.inf:  # how long the daemon was away is not known
            cause = "the command stopped waiting while the daemon was restarting"
            self._outages.append(Outage("daemon", cause, 0, now, Effect.STALLED))
        elif now - before >= LEAST_STALL_S:
            cause = "the daemon stalled while the command waited for it"
            self._outages.append(Outage("daemon", cause, before, now, Effect.STALLED))
        self._looked_at = now

    def outages(self, work: Work) -> list[Outage]:
        wait = work.waits.get("daemon")
        if wait is None or (not wait.seconds and wait.moved_on_at is None):
            return []
        self.look()  # after a stall, this may run before the regular look does
        return [*filter(work.overlaps, self._outages)]
