"""One sandbox's log, and writing a step to it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import trio
from trio.lowlevel import ParkingLot

from dsec.dsecd.core.record_file import NO_ID, RecordFile, encode
from dsec.dsecd.core.tally import Row
from dsec.dsecd.trajectories import records
from dsec.dsecd.trajectories.script import Entry, Script
from dsec.dsecd.trajectories.secrets import Secrets, show
from libdsec import wire
from libdsec.errors import QuotaExceeded, Unavailable
from libdsec.results import SandboxInfo

_KEPT_WITHOUT_KEY = (1 << 20, 64 << 10, 64 << 10)
_BARE_BYTES = 512
_FREE_DATA_BYTES = 32  # a connection's id


@dataclass
class Budget:
    """What the node's logs may take."""

    each: int
    total: int
    disk_room: Callable[[], float]
    used: int = 0
    next_sweep_at: int = 0
    is_due: trio.Event = field(default_factory=trio.Event)

    def spend(self, size: int) -> None:
        self.used += size
        if self.used > self.next_sweep_at:
            self.is_due.set()


class Trajectory:
    __slots__ = (
        *("__weakref__", "_loading", "_script", "budget", "changed", "file", "is_closed"),
        *("leader", "open_steps", "running"),
    )

    def __init__(self, file: RecordFile, budget: Budget) -> None:
        self.file, self.budget = file, budget
        self.changed = ParkingLot()
        self.is_closed = False
        self.open_steps = 0
        self.running: dict[bytes, Any] = {}
        """The steps of scripts that the node is carrying out, by request."""
        self.leader: bytes | None = None
        """The run that is known to be past all its steps."""
        self._script: Script | None = None
        self._loading: trio.Event | None = None

    def append(self, data: bytes) -> bool:
        try:
            self.file.append(data)
        except OSError:
            return False
        finally:
            if self.changed:
                self.changed.unpark_all()
        self.budget.spend(len(data))
        return True

    def close(self, info: SandboxInfo, secrets: Secrets) -> None:
        self.is_closed = True
        ending = (info.ended_at, info.reason, info.fault, secrets.hide(info.detail))
        self.append(encode(records.ENDED, NO_ID, ending))

    def add_event(self, row: Row, secrets: Secrets) -> bool:
        """Rewards depend on events, so no word that the agent has made a secret is hidden here."""
        subject = secrets.given_by_caller().hide(row.subject)
        return self.append(encode(records.EVENT, NO_ID, row._replace(subject=subject)))

    def events(self) -> list[Row]:
        """It blocks."""
        with self.file.reader(show) as read:
            return [Row(*read(each.at)) for each in self.file.scan() if each.kind == records.EVENT]

    async def script(self) -> Script:
        """Its steps so far. They are read only for a replay, or after a restart."""
        while self._loading is not None:
            await self._loading.wait()
        if (script := self._script) is None:
            self._loading = loading = trio.Event()
            try:
                await trio.to_thread.run_sync((script := Script(self.file)).catch_up)
                self._script = script
            finally:
                self._loading = None
                loading.set()
        script.catch_up()
        return script

    def forget_script(self) -> None:
        self._script = None


class Step:
    """With `is_whole` its content is kept as far as the quota allows, and otherwise its start."""

    def __init__(
        self, trajectory: Trajectory, request_id: bytes, secrets: Secrets, *, is_whole: bool
    ) -> None:
        self.sizes = [0, 0, 0]
        self.held = [b"", b"", b""]
        """The end of each stream, while it may be the start of a secret."""
        self.lost: str | None = None
        self._trajectory, self._id, self._secrets = trajectory, request_id, secrets
        self._is_whole = is_whole
        self._is_cut = [False] * 3
        # So that one large step leaves room for those after it.
        self._room = (trajectory.budget.each - trajectory.file.size) * 3 // 4

    def _fits(self, record: bytes) -> bool:
        budget = self._trajectory.budget
        if len(record) > min(self._room, budget.each - self._trajectory.file.size):
            self.lost = records.QUOTA
        elif len(record) > min(budget.total - budget.used, budget.disk_room()):
            self.lost = records.NODE
        else:
            self._room -= len(record)
            return True
        return False

    def _append(self, kind: int, whole: object, bare: Callable[[], object]) -> bool:
        record = encode(kind, self._id, whole)
        if len(record) > _BARE_BYTES and not self._fits(record):
            record = encode(kind, self._id, bare())
        return self._trajectory.append(record)

    def begin(
        self,
        operation: str,
        arguments: dict[str, Any],
        run: bytes | None = None,
        fingerprint: bytes | None = None,
    ) -> None:
        """If it raises, the step is not in the log."""
        trajectory = self._trajectory
        if trajectory.file.size > trajectory.budget.each * 5 // 4:
            raise QuotaExceeded("the sandbox's log is full (log_quota_mb)")
        now = time.time()
        whole = (now, operation, self._secrets.hide(arguments), run, fingerprint)
        if not self._append(records.BEGIN, whole, lambda: (now, operation, None, run, fingerprint)):
            raise Unavailable("the node cannot write the sandbox's log, so the call was not begun")
        trajectory.open_steps += 1

    def take_up(self, entry: Entry | None) -> None:
        """In place of `begin`, for one that has begun."""
        self.sizes = [*entry.sizes] if entry else self.sizes
        self._trajectory.open_steps += 1

    def add(self, stream: int, offset: int, data: wire.Buffer) -> None:
        known = self.sizes[stream]
        if offset + len(data) <= known:
            return
        self.sizes[stream] = offset + len(data)
        if offset > known and not self._is_cut[stream]:
            self._cut(stream, self.lost or records.NODE)
        if self._is_cut[stream]:
            return
        start, data = known - len(self.held[stream]), memoryview(data)[known - offset :]
        left = len(data) if self._is_whole else _KEPT_WITHOUT_KEY[stream] - known
        kept = self.held[stream] + data[:left]
        safe = self._secrets.safe_length(kept)
        self.held[stream] = kept[safe:]
        self._write(stream, start, kept[:safe])
        if left < len(data):
            self._cut(stream, records.CLIPPED)

    def _cut(self, stream: int, why: str) -> None:
        self.lost, self._is_cut[stream], self.held[stream] = why, True, b""

    def _write(self, stream: int, start: int, data: bytes) -> None:
        if data:
            fields = (stream, start, start + len(data), self._secrets.hide(data))
            record = encode(records.DATA, self._id, fields)
            if start + len(data) > _FREE_DATA_BYTES and not self._fits(record):
                self._cut(stream, self.lost or records.NODE)
            elif not self._trajectory.append(record):
                self._cut(stream, records.NODE)

    def end(self, reply: Any, error: dict[str, Any] | None) -> bool:
        """Says whether that is on record."""
        for stream, held in enumerate(self.held):
            self._write(stream, self.sizes[stream] - len(held), held)
        self._trajectory.open_steps -= 1
        now = time.time()
        outcome = self._secrets.hide((reply, error))
        output = reply.get("data", b"") if isinstance(reply, dict) else b""  # of a `read`
        if not self._is_whole and len(output) > _KEPT_WITHOUT_KEY[wire.STDOUT]:
            outcome, self.lost = None, records.CLIPPED

        def fields(kept: object = None) -> object:
            return now, kept, self.sizes, self.lost, not self._is_cut[wire.INPUT]

        return self._append(records.END, fields(outcome), fields)
