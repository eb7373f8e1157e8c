"""Keeps one rollout's state. Each change is written to a file first, so a new daemon has it all."""

import hashlib
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from trio.lowlevel import ParkingLot

from dsec.dsecd.core.record_file import NO_ID, RecordFile, encode
from libdsec.errors import Unavailable
from libdsec.projects import ROOT
from libdsec.results import RolloutInfo
from libdsec.versions import check_version

FORMAT = 2
"""Format 2 has marks in the place of the secrets in a plan's command."""

# The kinds of record.
_HEAD, _OPENED, _PIECE, _CALL, _ANSWER, _CLOSED, _FAULT, _TIMED_OUT, _ENDED, _SPENT = range(1, 11)
_MADE = 11
"""Journals of the first release have no such records, and that release passes over them."""


@dataclass(frozen=True)
class Plan:
    """What a rollout is to do, and within which limits. It is the journal's first record."""

    id: str
    job: str | None
    key: str | None
    holder: list[Any]
    """The fields of the `KeyHolder` that describes the request which created the rollout."""
    worker_id: str
    sandbox_id: str | None
    command: dict[str, Any]
    """The arguments for `spawn`, with the worker's secrets hidden."""
    timeout: float | None
    images: list[str]
    max_sandboxes: int
    created_at: float
    network_rules: dict[str, Any] = field(default_factory=dict)
    group: str | None = None
    """The network rules and the group are those of the agent's sandbox."""
    project: str = ROOT


@dataclass
class RecordedCall:
    """One model call. `asked_at` and `answer_at` are the offsets of its records in the file."""

    asked_at: int
    digest: bytes
    answer_at: int | None = None
    answered_by: bytes | None = None
    """The id of the trainer's request that brought the answer."""
    is_delivered: bool = False


@dataclass
class WorkerConnection:
    """An open connection from the worker to the model's address. It carries one call."""

    pieces_at: list[int] = field(default_factory=list)
    call: int | None = None


class Journal:
    """A rollout's state in memory, with the file from which it can be rebuilt.

    Each change is appended by `_add` and then carried out by `_apply`. Opening a journal applies
    its records in the same way.
    """

    def __init__(self, file: RecordFile, plan: Plan, quota: int) -> None:
        self.file = file
        self.plan = plan
        self.quota = quota
        self.calls: list[RecordedCall] = []
        self.connections: dict[int, WorkerConnection] = {}
        self.next_connection = 0
        self.spent_s = 0.0
        """How long the worker has run, while it was not waiting for the model."""
        self.platform_fault: str | None = None
        """The message of the first platform fault that was reported to the worker."""
        self.made: set[str] = set()
        """The ids of the sandboxes that the worker has made, forks and graders included."""
        self.has_timed_out = False
        self.has_ended = False
        self.changed = ParkingLot()
        """Tasks park here until the next change."""
        self._undelivered = defaultdict[bytes, list[int]](list)
        """The numbers of the calls whose answers have not reached the worker, by their digest."""
        self._ending: int | dict[str, Any] = 0
        """The offset of the ending's record, or the ending itself if that could not be written."""

    @classmethod
    def start(cls, path: str, plan: Plan, quota: int) -> "Journal":
        """Create the journal of a new rollout."""
        journal = cls(RecordFile(path), plan, quota)
        journal._add(_HEAD, {"format": FORMAT, "plan": vars(plan)})
        return journal

    @classmethod
    def open(cls, path: str, quota: int) -> "Journal":
        """Load a journal that an earlier daemon wrote. `Plan` has the defaults for older files."""
        file = RecordFile.open(path)
        with file.reader() as read:
            head = read(0)
            check_version(path, found=head["format"], supported=FORMAT)
            journal = cls(file, Plan(**head["plan"]), quota)
            for record in file.scan():
                journal._apply(record.kind, record.at, record.id, read(record.at))
        return journal

    def _add(self, kind: int, fields: Any, id: bytes = NO_ID) -> None:
        try:
            at = self.file.append(encode(kind, id, fields))
        except OSError as error:
            raise Unavailable(f"the node cannot write the rollout: {error.strerror}") from None
        self._apply(kind, at, id, fields)
        self.changed.unpark_all()

    def _apply(self, kind: int, at: int, id: bytes, fields: Any) -> None:
        if kind == _OPENED:
            self.connections[fields] = WorkerConnection()
            self.next_connection = fields + 1
        elif kind == _PIECE:
            connection, _ = fields
            self.connections[connection].pieces_at.append(at)
        elif kind == _CALL:
            self.connections[fields["connection"]].call = fields["number"]
            self.spent_s = fields["spent_s"]
            if fields["number"] == len(self.calls):
                self._undelivered[id].append(len(self.calls))
                self.calls.append(RecordedCall(at, id))
        elif kind == _ANSWER:
            call = self.calls[fields["number"]]
            call.answer_at = at
            call.answered_by = id
        elif kind == _CLOSED:
            connection, is_delivered = fields
            number = self.connections.pop(connection).call
            if number is not None and is_delivered and not self.calls[number].is_delivered:
                call = self.calls[number]
                call.is_delivered = True
                self._undelivered[call.digest].remove(number)
        elif kind == _SPENT:
            self.spent_s = fields
        elif kind == _FAULT:
            self.platform_fault = fields
        elif kind == _MADE:
            self.made.update(fields)
        elif kind == _TIMED_OUT:
            self.has_timed_out = True
        elif kind == _ENDED:
            self.has_ended = True
            self._ending = at

    def opened(self, connection: int) -> None:
        """Record that the worker has opened a connection to the model's address."""
        self._add(_OPENED, connection)

    def received(self, connection: int, piece: bytes) -> None:
        """Record part of a request, since aether drops what the daemon has read."""
        self._add(_PIECE, (connection, piece))

    def pieces(self, connection: int) -> list[bytes]:
        """Return the parts of a request that `received` has recorded."""
        return [self.file.read(at)[1] for at in self.connections[connection].pieces_at]

    def asked(
        self, connection: int, method: str, path: str, headers: dict[str, str], body: bytes
    ) -> int:
        """Record a model call, and return its number.

        A client that gave up waiting and asks the same again has made one call, and gets the same
        number.
        """
        digest = hashlib.blake2b(f"{method} {path} ".encode() + body, digest_size=16).digest()
        awaited = {each.call for each in self.connections.values()}
        abandoned = (number for number in self._undelivered[digest] if number not in awaited)
        number = next(abandoned, len(self.calls))
        fields: dict[str, Any] = {
            "connection": connection,
            "number": number,
            "spent_s": self.spent_s,
        }
        if number == len(self.calls):
            fields |= {"asked_at": time.time(), "method": method, "path": path, "body": body}
            fields["headers"] = headers
        self._add(_CALL, fields, digest)
        return number

    def answered(self, number: int, request_id: bytes, answer: dict[str, Any]) -> None:
        """Record the trainer's answer to a model call."""
        self._add(_ANSWER, answer | {"number": number, "answered_at": time.time()}, request_id)

    def closed(self, connection: int, is_delivered: bool) -> None:
        """Record that a connection has closed, and whether the worker got its answer."""
        self._add(_CLOSED, (connection, is_delivered))

    def note_platform_fault(self, message: str) -> None:
        if self.platform_fault is None:
            self.platform_fault = message
            self._add(_FAULT, message)

    def note_made(self, sandbox_ids: list[str]) -> None:
        if not self.made.issuperset(sandbox_ids):
            self._add(_MADE, sandbox_ids)

    def spend(self, seconds: float) -> None:
        """Add to the worker's running time. If there is a timeout, it is recorded every 10 s."""
        before = self.spent_s
        self.spent_s += seconds
        if self.plan.timeout and before // 10 != self.spent_s // 10:
            self._add(_SPENT, self.spent_s)

    def note_timeout(self) -> None:
        self._add(_TIMED_OUT, True)

    def end(self, ending: dict[str, Any]) -> bool:
        """End the rollout, and return whether that was written. A full disk leaves it in memory."""
        ending["ended_at"] = time.time()
        try:
            self._add(_ENDED, ending)
        except Unavailable:
            self.has_ended = True
            self._ending = ending
            self.changed.unpark_all()
        return self._ending is not ending

    def ending(self) -> dict[str, Any]:
        return self._ending if isinstance(self._ending, dict) else self.file.read(self._ending)

    def call(self, number: int) -> dict[str, Any]:
        """Read a call and any answer from the file, as the fields of a `ModelCall`."""
        call = self.calls[number]
        fields: dict[str, Any] = self.file.read(call.asked_at)
        if call.answer_at:
            fields |= self.file.read(call.answer_at)
        return fields | {"is_delivered": call.is_delivered}

    def waiting(self) -> int:
        """Return how many of the worker's connections wait for the trainer."""
        calls = (each.call for each in self.connections.values() if each.call is not None)
        return 0 if self.has_ended else sum(not self.calls[number].answer_at for number in calls)

    def info(self) -> RolloutInfo:
        plan = self.plan
        return RolloutInfo(
            id=plan.id,
            job=plan.job,
            key=plan.key,
            worker_id=plan.worker_id,
            sandbox_id=plan.sandbox_id,
            created_at=plan.created_at,
            has_ended=self.has_ended,
            model_calls=len(self.calls),
            waiting=self.waiting(),
        )
