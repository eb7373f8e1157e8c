"""Counts a sandbox's events. However many there are, it writes a bounded number of rows."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from libdsec.results import Event

MAX_SUBJECTS = 256
"""Further subjects of one kind are counted together, as `OTHERS`."""
_MAX_CHARACTERS = 300
OTHERS = "(others)"


class Row(NamedTuple):
    """The stored record that an event has happened some more times."""

    time: float
    kind: str
    subject: str
    times: int
    """How often it has happened since the last row with this kind and subject."""


@dataclass(slots=True)
class _Count:
    total: int = 0
    written: int = 0
    last_at: float = 0


class Tally:
    """Counts events by kind and subject, and passes rows to `write` ever more rarely."""

    def __init__(self, write: Callable[[Row], object]) -> None:
        self._write = write
        self._counts: dict[tuple[str, str], _Count] = {}
        self._subjects = Counter[str]()

    @property
    def is_empty(self) -> bool:
        return not self._counts

    def note(self, kind: str, subject: str, times: int = 1) -> None:
        """Count an event. A row is written the first time, and whenever the count has doubled."""
        key = (kind, subject[:_MAX_CHARACTERS])
        if key not in self._counts:
            self._subjects[kind] += 1
            if self._subjects[kind] > MAX_SUBJECTS:
                key = (kind, OTHERS)
        count = self._counts.setdefault(key, _Count())
        count.total += times
        count.last_at = time.time()
        if count.total >= 2 * count.written:
            self._write_row(key, count)

    def _write_row(self, key: tuple[str, str], count: _Count) -> None:
        if count.total > count.written:
            kind, subject = key
            self._write(Row(count.last_at, kind, subject, count.total - count.written))
            count.written = count.total

    def flush(self) -> None:
        """Write rows for all that has been counted and not yet written."""
        for key, count in self._counts.items():
            self._write_row(key, count)


def merge(rows: Iterable[Row]) -> list[Event]:
    """Sum the rows into one event for each kind and subject, in the order of their first rows."""
    events: dict[tuple[str, str], Event] = {}
    subjects = Counter[str]()
    for at, kind, subject, times in sorted(rows):
        if (kind, subject) not in events and subject != OTHERS:
            subjects[kind] += 1
            if subjects[kind] > MAX_SUBJECTS:
                subject = OTHERS
        earlier = events.get((kind, subject), Event(kind, subject, 0, at, at))
        events[kind, subject] = Event(kind, subject, earlier.count + times, earlier.first_at, at)
    return [*events.values()]
