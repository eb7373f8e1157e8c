"""A rollout's state. Each change is a record in its file first, so a new daemon has it all."""

import hashlib
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from trio.lowlevel import ParkingLot

from dsec.dsecd.core.record_file import NO_ID, RecordFile, encode
from libdsec.errors import Unavailable, Unsupported
from libdsec.projects import ROOT
from libdsec.results import RolloutInfo

MAX_BODY_BYTES = 32 << 20
"""The limit on the body of a model call, and on that of its response."""
FORMAT = 2
"""Format 2 has marks in the place of the secrets in a plan's command."""
_HEAD, _OPENED, _PIECE, _CALL, _ANSWER, _CLOSED, _TROUBLE, _TIMED_OUT, _ENDED, _SPENT = range(1, 11)
_MADE = 11
"""Journals of the first release have no such records, and that release passes over them."""


@dataclass(frozen=True)
class Plan:
    id: str
    job: str | None
    key: str | None
    holder: list[Any]
    """The request that made it, as a `Holder`."""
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
    """With the rules, those of the agent's sandbox."""
    project: str = ROOT


@dataclass
class CallPlaces:
    asked_at: int
    digest: bytes
    answer_at: int | None = None
    answered_by: bytes | None = None
    is_delivered: bool = False


@dataclass
class WorkerConnection:
    """One that is open, to the model's address. It carries one call."""

    pieces_at: list[int] = field(default_factory=list)
    call: int | None = None


class Journal:
    def __init__(self, file: RecordFile, plan: Plan, quota: int) -> None:
        self.file, self.plan, self.quota = file, plan, quota
        self.calls: list[CallPlaces] = []
        self.connections: dict[int, WorkerConnection] = {}
        self.next_connection = 0
        self.spent_s = 0.0
        """How long the worker has run, while it was not waiting for the model."""
        self.trouble: str | None = None
        """The first fault of the platform's that the worker was told of."""
        self.made: set[str] = set()
        """The ids of the sandboxes that the worker has made, forks and graders included."""
        self.has_timed_out = self.has_ended = False
        self.changed = ParkingLot()
        self._alike = defaultdict[bytes, list[int]](list)
        self._ending: int | dict[str, Any] = 0

    @classmethod
    def start(cls, path: str, plan: Plan, quota: int) -> "Journal":
        journal = cls(RecordFile(path), plan, quota)
        journal._add(_HEAD, {"format": FORMAT, "plan": vars(plan)})
        return journal

    @classmethod
    def open(cls, path: str, quota: int) -> "Journal":
        file = RecordFile.open(path)
        with file.reader() as read:
            if (head := read(0))["format"] > FORMAT:
                raise Unsupported(f"{path} was written by a newer release; upgrade DSec")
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
            self.connections[fields[0]].pieces_at.append(at)
        elif kind == _CALL:
            self.connections[fields["connection"]].call = fields["number"]
            self.spent_s = fields["spent_s"]
            if fields["number"] == len(self.calls):
                self._alike[id].append(len(self.calls))
                self.calls.append(CallPlaces(at, id))
        elif kind == _ANSWER:
            call = self.calls[fields["number"]]
            call.answer_at, call.answered_by = at, id
        elif kind == _CLOSED:
            number = self.connections.pop(fields[0]).call
            if number is not None and fields[1] and not (call := self.calls[number]).is_delivered:
                call.is_delivered = True
                self._alike[call.digest].remove(number)
        elif kind == _SPENT:
            self.spent_s = fields
        elif kind == _TROUBLE:
            self.trouble = fields
        elif kind == _MADE:
            self.made.update(fields)
        elif kind == _TIMED_OUT:
            self.has_timed_out = True
        elif kind == _ENDED:
            self.has_ended, self._ending = True, at

    def opened(self, connection: int) -> None:
        self._add(_OPENED, connection)

    def received(self, connection: int, piece: bytes) -> None:
        """Part of a request, which aether will drop."""
        self._add(_PIECE, (connection, piece))

    def pieces(self, connection: int) -> list[bytes]:
        return [self.file.read(at)[1] for at in self.connections[connection].pieces_at]

    def asked(self, connection: int, method: str, path: str, body: bytes) -> int:
        """Gives its number. A client that gave up waiting and asks again has made one call."""
        digest = hashlib.blake2b(f"{method} {path} ".encode() + body, digest_size=16).digest()
        awaited = {each.call for each in self.connections.values()}
        abandoned = (number for number in self._alike[digest] if number not in awaited)
        number = next(abandoned, len(self.calls))
        fields = {"connection": connection, "number": number, "spent_s": self.spent_s}
        request = {"asked_at": time.time(), "method": method, "path": path, "body": body}
        self._add(_CALL, fields | (request if number == len(self.calls) else {}), digest)
        return number

    def answered(self, number: int, request_id: bytes, answer: dict[str, Any]) -> None:
        self._add(_ANSWER, answer | {"number": number, "answered_at": time.time()}, request_id)

    def closed(self, connection: int, is_delivered: bool) -> None:
        self._add(_CLOSED, (connection, is_delivered))

    def note_trouble(self, message: str) -> None:
        if self.trouble is None:
            self.trouble = message
            self._add(_TROUBLE, message)

    def note_made(self, sandbox_ids: list[str]) -> None:
        if not self.made.issuperset(sandbox_ids):
            self._add(_MADE, sandbox_ids)

    def spend(self, seconds: float) -> None:
        before, self.spent_s = self.spent_s, self.spent_s + seconds
        if self.plan.timeout and before // 10 != self.spent_s // 10:
            self._add(_SPENT, self.spent_s)

    def note_timeout(self) -> None:
        self._add(_TIMED_OUT, True)

    def end(self, ending: dict[str, Any]) -> bool:
        """Says whether that is on record. On a full disk it is only in memory."""
        ending["ended_at"] = time.time()
        try:
            self._add(_ENDED, ending)
        except Unavailable:
            self.has_ended, self._ending = True, ending
            self.changed.unpark_all()
        return self._ending is not ending

    def ending(self) -> dict[str, Any]:
        return self._ending if isinstance(self._ending, dict) else self.file.read(self._ending)

    def call(self, number: int) -> dict[str, Any]:
        """The fields of a `ModelCall`."""
        places = self.calls[number]
        fields: dict[str, Any] = self.file.read(places.asked_at)
        fields |= self.file.read(places.answer_at) if places.answer_at else {}
        return fields | {"is_delivered": places.is_delivered}

    def waiting(self) -> int:
        """How many of the worker's connections wait for the trainer."""
        calls = (each.call for each in self.connections.values() if each.call is not None)
        return 0 if self.has_ended else sum(not self.calls[number].answer_at for number in calls)

    def info(self) -> RolloutInfo:
        plan = self.plan
        ids = (plan.id, plan.job, plan.key, plan.worker_id, plan.sandbox_id)
        return RolloutInfo(*ids, plan.created_at, self.has_ended, len(self.calls), self.waiting())
