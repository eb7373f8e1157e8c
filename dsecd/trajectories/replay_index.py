"""Indexes the steps in a log, and tracks how far each run of the trainer has replayed them."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dsec.dsecd.core.record_file import Record, RecordFile
from dsec.dsecd.trajectories import records
from libdsec import wire
from libdsec.errors import Unavailable


@dataclass(slots=True, eq=False)
class Entry:
    """Where one step's records are. The fields that end in `_at` are offsets in the log's file."""

    number: int
    request_id: bytes
    fingerprint: bytes | None
    """This is None unless the step can be replayed."""
    begin_at: int
    end_at: int | None = None
    outputs_at: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=lambda: [0, 0, 0])
    """How much of each stream the log has."""


@dataclass
class _Run:
    """One run's progress. It has claimed the steps that it began, and those replayed to it."""

    claimed: set[Entry] = field(default_factory=set)
    occurrences: Counter[bytes] = field(default_factory=Counter)
    """How many steps it has claimed with each fingerprint."""
    passed: int = 0
    """It has claimed this many steps from the start of the log, without a gap."""


class ReplayIndex:
    """Maps each recorded call to its step, so that a replay or a repeated request can find it.

    It is built from the log's file, and can be dropped and built again at any time.
    """

    def __init__(self, file: RecordFile) -> None:
        self.by_request: dict[bytes, Entry] = {}
        self.steps: list[Entry] = []
        """The steps that can be replayed, in the order in which they began."""
        self.ended_at: int | None = None
        """The offset of the record of the sandbox's end, once there is one."""
        self._file = file
        self._read_to = 0
        self._numbers = itertools.count()
        self._by_fingerprint = defaultdict[bytes, list[Entry]](list)
        self._runs = defaultdict[bytes, _Run](_Run)

    def catch_up(self) -> None:
        """Index the records that have been appended since the last call."""
        size = self._file.size
        if self._read_to < size:
            with self._file.reader() as read:
                for record in self._file.scan(self._read_to):
                    self._add(record, read)
                    self._read_to = record.end
        if self._read_to < size:
            raise Unavailable(f"the sandbox's log is damaged at byte {self._read_to}")

    def _add(self, record: Record, read: Callable[[int], Any]) -> None:
        entry = self.by_request.get(record.id)
        if record.kind == records.BEGIN:
            begin = records.Begin(*read(record.at))
            entry = Entry(next(self._numbers), record.id, begin.fingerprint, record.at)
            self.by_request[record.id] = entry
            if begin.run and begin.fingerprint:
                self.steps.append(entry)
                self._by_fingerprint[begin.fingerprint].append(entry)
                self._claim(begin.run, entry)
        elif record.kind == records.CLAIM:
            claim = records.Claim(*read(record.at))
            self.by_request[record.id] = entry = self.by_request[claim.step]
            self._claim(claim.run, entry)
        elif record.kind == records.DATA and entry:
            data = records.Data(*read(record.at))
            entry.sizes[data.stream] = data.end
            if data.stream != wire.INPUT:
                entry.outputs_at.append(record.at)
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
        """Return the step that a run asks for, and a step that it has to ask for first.

        The first is None if the request is new. The second is the earliest step that the run has
        not claimed and that had ended before the wanted one began, or None if there is none. A new
        request comes after all steps.
        """
        run = self._runs[run_id]
        alike = self._by_fingerprint.get(fingerprint, ())
        seen = run.occurrences[fingerprint]
        wanted = alike[seen] if seen < len(alike) else None
        for number in range(run.passed, len(self.steps)):
            entry = self.steps[number]
            if entry is wanted:
                break
            is_earlier = wanted is None or (entry.end_at and entry.end_at < wanted.begin_at)
            if is_earlier and entry not in run.claimed:
                return wanted, entry
        return wanted, None
