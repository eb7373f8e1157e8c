"""Counts a sandbox's events. However many there are, it writes a bounded number of rows."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from libdsec.results import Event

MOST_SUBJECTS, _MOST_CHARACTERS = 256, 300
OTHERS = "(others)"


class Row(NamedTuple):
    time: float
    kind: str
    subject: str
    times: int
    """Since the last row with this kind and subject."""


@dataclass(slots=True)
class _Count:
    total: int = 0
    written: int = 0
    last_at: float = 0


class Tally:
    def __init__(self, write: Callable[[Row], object]) -> None:
        self._write = write
        self._counts: dict[tuple[str, str], _Count] = {}
        self._subjects = Counter[str]()

    def note(self, kind: str, subject: str, times: int = 1) -> None:
        """A row is written for the first, and whenever the count has doubled."""
        if (key := (kind, subject[:_MOST_CHARACTERS])) not in self._counts:
            self._subjects[kind] += 1
            key = key if self._subjects[kind] <= MOST_SUBJECTS else (kind, OTHERS)
        count = self._counts.setdefault(key, _Count())
        count.total, count.last_at = count.total + times, time.time()
        if count.total >= 2 * count.written:
            self._catch_up(key, count)

    def _catch_up(self, key: tuple[str, str], count: _Count) -> None:
        if count.total > count.written:
            self._write(Row(count.last_at, *key, count.total - count.written))
            count.written = count.total

    def flush(self) -> None:
        for key, count in self._counts.items():
            self._catch_up(key, count)


def merge(rows: Iterable[Row]) -> list[Event]:
    events: dict[tuple[str, str], Event] = {}
    subjects = Counter[str]()
    for at, kind, subject, times in sorted(rows):
        if (kind, subject) not in events and subject != OTHERS:
            subjects[kind] += 1
            subject = subject if subjects[kind] <= MOST_SUBJECTS else OTHERS
        earlier = events.get((kind, subject), Event(kind, subject, 0, at, at))
        events[kind, subject] = Event(kind, subject, earlier.count + times, earlier.first_at, at)
    return [*events.values()]
