"""Writes one sandbox's log, step by step, within the limits on its size."""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import trio
from trio.lowlevel import ParkingLot

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.common.board import Column
from dsec.dsecd.core.record_file import NO_ID, RecordFile, encode
from dsec.dsecd.core.tally import Row
from dsec.dsecd.trajectories import records
from dsec.dsecd.trajectories.replay_index import Entry, ReplayIndex
from dsec.dsecd.trajectories.secrets import Secrets, show
from libdsec import wire
from libdsec.errors import QuotaExceeded, Unavailable
from libdsec.protocol.operations import RECORD_REWARD
from libdsec.results import Result, SandboxInfo, from_wire

_KEPT_WITHOUT_KEY = (1 << 20, 64 << 10, 64 << 10)
"""How much of a step's input, stdout and stderr is logged if its sandbox has no key."""
_TAIL_BYTES = 64 << 10
"""How much of the end of each of a command's outputs is logged besides."""
_SMALL_RECORD_BYTES = 512
"""A step's first or last record is written whatever the quota, if it is no larger than this."""
_FREE_DATA_BYTES = 32
"""So is this much of the start of each stream, which is enough for a connection's id."""


@dataclass
class LogBudget:
    """How many bytes the node's logs may take, each and in all, and how many they have taken."""

    per_log: int
    total: int
    spare_bytes: Callable[[], float]
    by_shard: Column
    """What each shard's logs take."""
    next_sweep_at: float = 0
    sweep_is_due: trio.Event = field(default_factory=trio.Event)

    @property
    def used(self) -> float:
        return self.by_shard.total()

    def spend(self, size: int) -> None:
        self.by_shard.own += size
        if self.used > self.next_sweep_at:
            self.sweep_is_due.set()


class Trajectory:
    """One sandbox's log. `StepWriter` adds its steps, and `Trajectories` opens and removes it."""

    __slots__ = (
        "__weakref__",
        "_index",
        "_loading",
        "budget",
        "changed",
        "file",
        "is_closed",
        "is_live",
        "leader",
        "open_steps",
        "running",
    )

    def __init__(self, file: RecordFile, budget: LogBudget) -> None:
        self.file = file
        self.budget = budget
        self.changed = ParkingLot()
        """Tasks park here until the next append."""
        self.is_closed = False
        self.is_live = False
        """Whether its sandbox is running, so that more steps are likely."""
        self.open_steps = 0
        """How many steps have begun and not ended."""
        self.running: dict[bytes, Any] = {}
        """The replayable steps that the node is carrying out, by the id of their request."""
        self.leader: bytes | None = None
        """The run that is known to have caught up with the log, and so needs no replay index."""
        self._index: ReplayIndex | None = None
        self._loading: trio.Event | None = None

    def append(self, data: bytes) -> bool:
        """Append encoded records, and return whether they could be written."""
        try:
            self.file.append(data, keep_open=self.is_live)
        except OSError:
            return False
        finally:
            if self.changed:
                self.changed.unpark_all()
        self.budget.spend(len(data))
        return True

    def close(self, info: SandboxInfo, secrets: Secrets) -> None:
        """Record that the sandbox has ended, and why."""
        self.is_closed = True
        self.is_live = False
        ending = (
            info.ended_at,
            info.reason,
            info.fault,
            secrets.hide(info.detail),
            secrets.are_any,
        )
        self.append(encode(records.ENDED, NO_ID, ending))

    def add_event(self, row: Row, secrets: Secrets) -> bool:
        """Record an event, and return whether it could be written.

        Rewards depend on events, so no word that the agent has made a secret is hidden here.
        """
        subject = secrets.given_by_caller().hide(row.subject)
        return self.append(encode(records.EVENT, NO_ID, row._replace(subject=subject)))

    def add_verdict(self, verify_id: bytes, verdict: Result, secrets: Secrets) -> None:
        """Record a grader's result. Past the quota, its output is left out."""
        if self.file.size > self.budget.per_log:
            verdict = dataclasses.replace(
                verdict, stdout_bytes=b"", stderr_bytes=b"", truncated=True
            )
        fields = records.Verdict(time.time(), secrets.hide(vars(verdict)))
        self.append(encode(records.VERDICT, verify_id, fields))

    def events(self) -> list[Row]:
        """Read all events from the log. This blocks."""
        with self.file.reader(show) as read:
            return [Row(*read(each.at)) for each in self.file.scan() if each.kind == records.EVENT]

    def had_secrets(self) -> bool:
        """Say whether a sandbox that has ended had secrets, which are now unknown. This blocks."""
        endings = (each for each in self.file.scan() if each.kind == records.ENDED)
        return all(records.Ended(*self.file.read(each.at)).had_secrets for each in endings)

    def last_grades(self) -> tuple[Result | None, float | None]:
        """Read the last verdict and the last reward from the log. This blocks."""
        verdict = reward = None
        with self.file.reader(show) as read:
            for each in self.file.scan():
                if each.kind == records.VERDICT:
                    verdict = from_wire(Result, records.Verdict(*read(each.at)).result)
                elif each.kind == records.BEGIN:
                    begin = records.Begin(*read(each.at))
                    if begin.operation == RECORD_REWARD.name and begin.arguments:
                        reward = float(begin.arguments["value"])
        return verdict, reward

    async def replay_index(self) -> ReplayIndex:
        """Return the index of the steps so far. Only a replay or a restart needs it built."""
        while self._loading is not None:
            await self._loading.wait()
        index = self._index
        if index is None:
            index = ReplayIndex(self.file)
            self._loading = loading = trio.Event()
            try:
                await run_blocking(index.catch_up)
                self._index = index
            finally:
                self._loading = None
                loading.set()
        index.catch_up()
        return index

    def drop_replay_index(self) -> None:
        """Free the index's memory. It is built again if it is needed."""
        self._index = None


class StepWriter:
    """Writes one step to a log: `begin`, then `add` for each piece of data, then `end`.

    With `is_whole`, its content is kept as far as the quota allows. Otherwise only the start of
    each stream is kept, and with `keeps_tails` the end of each output too.
    """

    def __init__(
        self,
        trajectory: Trajectory,
        request_id: bytes,
        secrets: Secrets,
        *,
        is_whole: bool,
        keeps_tails: bool = False,
    ) -> None:
        self.sizes = [0, 0, 0]
        """How long each stream is so far, counting what was not written."""
        self.held = [b"", b"", b""]
        """The end of each stream, which is held back while it may be the start of a secret."""
        self.lost: str | None = None
        """Why some content is missing, if any is."""
        self._trajectory = trajectory
        self._id = request_id
        self._secrets = secrets
        self._is_whole = is_whole
        self._is_cut = [False] * 3
        self._keeps_tails = keeps_tails
        self._tails: dict[int, tuple[int, bytes]] = {}
        """For each output that has been clipped, the size of its logged start, and its end."""
        # A step gets only part of the remaining quota, so that a large one leaves some for others.
        self._allowance = (trajectory.budget.per_log - trajectory.file.size) * 3 // 4

    def _charge(self, record: bytes) -> bool:
        """Charge a record to the step's allowance, or else note why not and return False."""
        budget = self._trajectory.budget
        if len(record) > min(self._allowance, budget.per_log - self._trajectory.file.size):
            self.lost = records.QUOTA
        elif len(record) > min(budget.total - budget.used, budget.spare_bytes()):
            self.lost = records.NODE
        else:
            self._allowance -= len(record)
            return True
        return False

    def _append(self, kind: int, whole: object, bare: Callable[[], object]) -> bool:
        """Append a record with the fields `whole`, or with those from `bare` if it is too large."""
        record = encode(kind, self._id, whole)
        if len(record) > _SMALL_RECORD_BYTES and not self._charge(record):
            record = encode(kind, self._id, bare())
        return self._trajectory.append(record)

    def begin(
        self,
        operation: str,
        arguments: dict[str, Any],
        run: bytes | None = None,
        fingerprint: bytes | None = None,
    ) -> None:
        """Record the start of the step. If this raises, the step is not in the log."""
        trajectory = self._trajectory
        if trajectory.file.size > trajectory.budget.per_log * 5 // 4:
            raise QuotaExceeded("the sandbox's log is full (log_quota_mb)")
        now = time.time()
        whole = (now, operation, self._secrets.hide(arguments), run, fingerprint)
        if not self._append(records.BEGIN, whole, lambda: (now, operation, None, run, fingerprint)):
            raise Unavailable("the node cannot write the sandbox's log, so the call was not begun")
        trajectory.open_steps += 1

    def resume(self, entry: Entry | None) -> None:
        """Continue a step whose start is in the log already. Call this in place of `begin`."""
        if entry:
            self.sizes = list(entry.sizes)
        self._trajectory.open_steps += 1

    def add(self, stream: int, offset: int, data: wire.Buffer) -> None:
        """Record data at an offset in a stream. Any part that was added before is skipped."""
        known = self.sizes[stream]
        if offset + len(data) <= known:
            return
        self.sizes[stream] = offset + len(data)
        if offset > known and not self._is_cut[stream]:
            self._cut(stream, self.lost or records.NODE)
        if stream in self._tails:
            head_size, tail = self._tails[stream]
            new = memoryview(data)[max(0, known - offset) :][-_TAIL_BYTES:]
            self._tails[stream] = (head_size, (tail + new)[-_TAIL_BYTES:])
        if self._is_cut[stream]:
            return
        start = known - len(self.held[stream])
        data = memoryview(data)[known - offset :]
        left = len(data) if self._is_whole else _KEPT_WITHOUT_KEY[stream] - known
        kept = self.held[stream] + data[:left]
        safe = self._secrets.safe_length(kept)
        self.held[stream] = kept[safe:]
        self._write(stream, start, kept[:safe])
        if left < len(data):
            if self._keeps_tails and stream != wire.INPUT and not self._is_cut[stream]:
                rest = self.held[stream] + data[left:][-_TAIL_BYTES:]
                self._tails[stream] = (start + safe, rest[-_TAIL_BYTES:])
            self._cut(stream, records.CLIPPED)

    def _cut(self, stream: int, why: str) -> None:
        """Stop recording a stream, so that the log holds its start without a gap."""
        self.lost = why
        self._is_cut[stream] = True
        self.held[stream] = b""

    def _write(self, stream: int, start: int, data: bytes) -> None:
        if data:
            fields = (stream, start, start + len(data), self._secrets.hide(data))
            record = encode(records.DATA, self._id, fields)
            if start + len(data) > _FREE_DATA_BYTES and not self._charge(record):
                self._cut(stream, self.lost or records.NODE)
            elif not self._trajectory.append(record):
                self._cut(stream, records.NODE)

    def _write_tail(self, stream: int, head_size: int, tail: bytes) -> None:
        if head_size + len(tail) < self.sizes[stream]:
            tail = self._secrets.without_cut_secret(tail)
        skipped = self.sizes[stream] - head_size - len(tail)
        record = encode(records.TAIL, self._id, (stream, skipped, self._secrets.hide(tail)))
        if self._charge(record):
            self._trajectory.append(record)

    def end(self, reply: Any, error: dict[str, Any] | None) -> bool:
        """Record the step's reply or error, and return whether that could be written."""
        for stream, held in enumerate(self.held):
            if held:
                self._write(stream, self.sizes[stream] - len(held), held)
        for stream, (head_size, tail) in self._tails.items():
            self._write_tail(stream, head_size, tail)
        self._trajectory.open_steps -= 1
        now = time.time()
        outcome = self._secrets.hide((reply, error))
        output = reply.get("data", b"") if isinstance(reply, dict) else b""  # of a `read`
        if not self._is_whole and len(output) > _KEPT_WITHOUT_KEY[wire.STDOUT]:
            outcome = None
            self.lost = records.CLIPPED

        def fields(kept: object = None) -> object:
            """Return the fields of a `records.End`. `lost` may change between two calls."""
            return now, kept, self.sizes, self.lost, not self._is_cut[wire.INPUT]

        return self._append(records.END, fields(outcome), fields)
