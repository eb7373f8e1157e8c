"""The steps in a log, and how far each run of the trainer's script has come through them."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dsec.dsecd.core.record_file import Record, RecordFile
from dsec.dsecd.trajectories import records
from libdsec.errors import Unavailable


@dataclass(slots=True, eq=False)
class Entry:
    number: int
    request_id: bytes
    fingerprint: bytes | None
    """None unless a script asked for it."""
    begin_at: int
    end_at: int | None = None
    outputs_at: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=lambda: [0, 0, 0])
    """How much of each stream the log has."""


@dataclass
class _Run:
    claimed: set[Entry] = field(default_factory=set)
    occurrences: Counter[bytes] = field(default_factory=Counter)
    passed: int = 0
    """It has claimed this many of the script's first steps."""


class Script:
    def __init__(self, file: RecordFile) -> None:
        self.by_request: dict[bytes, Entry] = {}
        self.steps: list[Entry] = []
        """Those that a script asked for."""
        self.ended_at: int | None = None
        self._file = file
        self._read_to = 0
        self._numbers = itertools.count()
        self._by_content = defaultdict[bytes, list[Entry]](list)
        self._runs = defaultdict[bytes, _Run](_Run)

    def catch_up(self) -> None:
        if self._read_to < (size := self._file.size):
            with self._file.reader() as read:
                for record in self._file.scan(self._read_to):
                    self._take(record, read)
                    self._read_to = record.end
        if self._read_to < size:
            raise Unavailable(f"the sandbox's log is damaged at byte {self._read_to}")

    def _take(self, record: Record, read: Callable[[int], Any]) -> None:
        entry = self.by_request.get(record.id)
        if record.kind == records.BEGIN:
            begin = records.Begin(*read(record.at))
            entry = Entry(next(self._numbers), record.id, begin.fingerprint, record.at)
            self.by_request[record.id] = entry
            if begin.run and begin.fingerprint:
                self.steps.append(entry)
                self._by_content[begin.fingerprint].append(entry)
                self._claim(begin.run, entry)
        elif record.kind == records.CLAIM:
            claim = records.Claim(*read(record.at))
            self.by_request[record.id] = entry = self.by_request[claim.step]
            self._claim(claim.run, entry)
        elif record.kind == records.DATA and entry:
            data = records.Data(*read(record.at))
            entry.sizes[data.stream] = data.end
            entry.outputs_at += [record.at] * bool(data.stream)
        elif record.kind == records.END and entry:
            entry.end_at = record.at
        elif record.kind == records.ENDED:
            self.ended_at = record.at

    def _claim(self, run_id: bytes, entry: Entry) -> None:
        assert entry.fingerprint
        run = self._runs[run_id]
        run.claimed.add(entry)
        run.occurrences[entry.fingerprint] += 1
        while run.passed < len(self.steps) and self.steps[run.passed] in run.claimed:
            run.passed += 1

    def match(self, run_id: bytes, fingerprint: bytes) -> tuple[Entry | None, Entry | None]:
        """The step that the run asks for, unless it is new; and one that it has to ask for first.

        That is any step that had ended before this one began. A new one comes after them all.
        """
        run = self._runs[run_id]
        alike, seen = self._by_content.get(fingerprint, ()), run.occurrences[fingerprint]
        wanted = alike[seen] if seen < len(alike) else None
        for number in range(run.passed, len(self.steps)):
            if (entry := self.steps[number]) is wanted:
                break
            is_earlier = not wanted or (entry.end_at or wanted.begin_at) < wanted.begin_at
            if is_earlier and entry not in run.claimed:
                return wanted, entry
        return wanted, None
