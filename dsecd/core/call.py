"""A call is one request in flight, with its input and output streams.

A handler sees only `Call`. A `ClientCall` has come over a connection, and an `OwnCall` is one that
the node makes for itself.
"""

import abc
import hashlib
import itertools
import logging
import math
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple, TypeVar

import trio
from trio.lowlevel import ParkingLot

from dsec.dsecd.common.stream import ByteStream
from dsec.dsecd.core.budget import UnreadResults
from dsec.dsecd.core.undos import Undo
from dsec.dsecd.core.usage import LOCAL
from libdsec import wire
from libdsec.errors import DSecError, FileError, Unavailable, error_to_wire
from libdsec.results import Progress

log = logging.getLogger("dsec.connection")

T = TypeVar("T")

_PROGRESS_INTERVAL_S = 0.1
_ROWS_PER_WRITE = 256


class Failed(Exception):
    """Carries an error that has already been turned into the body of an ERROR frame."""

    def __init__(self, body: dict[str, Any]) -> None:
        super().__init__(body["message"])
        self.body = body

    @classmethod
    def of(cls, error: Exception, operation: str, conceal: Callable[[str], str] = str) -> "Failed":
        """Convert any error. One that is a bug in the node is logged, and becomes Unavailable.

        `conceal` takes the secrets out of what is said about the error.
        """
        if isinstance(error, Failed):
            return error
        if not isinstance(error, DSecError | FileError):
            trace = conceal("".join(traceback.format_exception(error)))
            log.error("request crashed", extra={"operation": operation, "traceback": trace})
            error = Unavailable(f"the node failed in {operation}: {error!r}")
        body = error_to_wire(error)
        return cls(body | {"message": conceal(body["message"])})


def derived_id(base: bytes, purpose: bytes) -> bytes:
    """Return a new id, which is always the same for that base and purpose."""
    return hashlib.blake2s(purpose, key=base, digest_size=16).digest()


class Call(abc.ABC):
    """A request as its handler sees it: whose it is, its streams, and what to do at its end."""

    resumes_sandbox = True
    """Whether it resumes a sandbox that is paused."""
    needs_sandbox_awake = False
    """Whether its handler has asked for a running sandbox."""
    is_replay_step: ClassVar[bool] = False
    """Whether it goes on without its client, as a step that can be replayed does."""
    caller = LOCAL
    sees_all_projects = True
    """Whether it lists every project's sandboxes, as the node's own clients do."""
    is_judged = False
    """Whether its outcome has been checked for platform faults."""
    rollout: str | None = None
    """The id of the rollout whose worker has made the call, if a worker has."""
    tap: Callable[[int, int, wire.Buffer], None] | None = None
    """If set, this is given each stream's data, with its offset, before the data is passed on."""

    def __init__(
        self, request_id: bytes, resumed: list[int] | None, unread: UnreadResults | None = None
    ) -> None:
        self.request_id = request_id
        self.unread = unread or UnreadResults()
        """Counts the results that wait for its client. That client's other calls share it."""
        self.is_repeated = resumed is not None
        """Whether the client says that it has sent this request before."""
        self.may_have_begun = self.is_repeated
        """Whether an earlier daemon may have started its work."""
        self.resumed = resumed or [0, 0, 0]
        """How much of each stream got through before the client lost its last connection."""
        self.undo: Undo | None = None
        """How to end what the call has made, if the client turns out to have cancelled it."""
        self.aether_releases: list[Callable[[bool], None]] = []
        """These are called at its end, with whether the answer would survive the daemon's death."""
        self.on_finalize: list[Callable[[bool], None]] = []
        """These are called at its end, with whether its answer was sent, or is in the log."""
        self.sent = {wire.STDOUT: 0, wire.STDERR: 0}
        """How many bytes of each output have been written."""

    def finalize(self, *, delivered: bool, may_run_again: bool = True) -> None:
        """Run the callbacks that wait for the call's end, and forget them.

        Forgetting them frees the call's operations in aether, which refer to it, and their output.
        Unless the call `may_run_again`, aether is told to refuse its id from now on.
        """
        for action in self.aether_releases:
            action(delivered and may_run_again)
        for action in self.on_finalize:
            action(delivered)
        self.aether_releases.clear()
        self.on_finalize.clear()

    def derived_id(self, purpose: bytes) -> bytes:
        """Return an id for a further operation of this request. A repeat gets the same one."""
        return derived_id(self.request_id, purpose)

    @abc.abstractmethod
    async def read(self) -> list[wire.Buffer]:
        """Wait for input, and return up to about a chunk of it. The list is empty at its end."""

    @abc.abstractmethod
    async def write(self, stream: int, data: wire.Buffer) -> None:
        """Add data to `wire.STDOUT` or `wire.STDERR`, waiting while the reader is behind."""

    async def flush(self) -> None:  # noqa: B027
        """Wait until what has been written would survive the daemon's death."""

    def report(self, progress: Progress) -> None:  # noqa: B027
        """Tell the client, if there is one, how far the work has come."""

    async def write_rows(
        self, rows: Iterable[T], wanted: Callable[[T], bool] = lambda row: True
    ) -> None:
        """Send dataclasses as a stream of maps, and let other work run in between."""
        rest = iter(rows)
        while batch := [*itertools.islice(rest, _ROWS_PER_WRITE)]:
            encoded = (wire.encode_row(vars(row)) for row in batch if wanted(row))
            await self.write(wire.STDOUT, b"".join(encoded))
            await trio.lowlevel.checkpoint()


class OwnCall(Call):
    """A call that the node makes for itself. Both of its outputs are collected in `output`."""

    resumes_sandbox = False

    def __init__(self, request_id: bytes, more_input: bytes = b"") -> None:
        super().__init__(request_id, None)
        self.output = bytearray()
        self._input = memoryview(more_input)

    async def read(self) -> list[wire.Buffer]:
        piece = self._input[: wire.CHUNK_BYTES]
        self._input = self._input[wire.CHUNK_BYTES :]
        return [piece] if piece else []

    async def write(self, stream: int, data: wire.Buffer) -> None:
        self.sent[stream] += len(data)
        self.output += data

    def __enter__(self) -> "OwnCall":
        return self

    def __exit__(self, *exception: object) -> None:
        self.finalize(delivered=True)


class ReplyRoute(NamedTuple):
    """Where a call's frames go: a connection's stream, and the call's number on it."""

    stream: ByteStream
    number: int

    def send(self, kind: int, body: object) -> None:
        self.stream.send(wire.encode(kind, self.number, body))

    def send_data(self, stream: int, piece: wire.Buffer) -> None:
        """Send a DATA frame for one of the call's outputs, without copying the piece."""
        self.stream.send(wire.data_head(self.number, stream, len(piece)), piece)


class Outcome(NamedTuple):
    """How a client's call has ended, with the REPLY or ERROR frame that says so."""

    name: str
    """What the metrics call it: "ok", "cancelled", or the error's type."""
    kind: int
    body: Any
    frame: bytes


class ClientCall(Call):
    """A call that has come over a connection. Its streams are under flow control."""

    def __init__(
        self, route: ReplyRoute, request_id: bytes, resumed: list[int] | None, unread: UnreadResults
    ) -> None:
        super().__init__(request_id, resumed, unread)
        self.route = route
        self.scope = trio.CancelScope()
        self.undo_of_reply: Undo | None = None
        """This becomes `undo` once the handler has succeeded. A CANCEL after that runs it."""
        self._input: deque[wire.Buffer] = deque()
        self._input_credit = wire.WINDOW_BYTES
        self._input_offset = self.resumed[wire.INPUT]
        self._uncredited = 0
        self._credits = {wire.STDOUT: wire.WINDOW_BYTES, wire.STDERR: wire.WINDOW_BYTES}
        self._changed = ParkingLot()
        self._last_progress = ("", -math.inf)

    def is_attached_to(self, stream: ByteStream, number: int) -> bool:
        """Return whether frames with that number, on that connection, are meant for this call."""
        return self.route == (stream, number)

    async def wait_to_start(self) -> None:
        """Wait while the client is behind in reading, so that its replies do not pile up."""
        await self.route.stream.drain()

    def translate_error(self, body: dict[str, Any]) -> dict[str, Any]:
        """Return the error that the client is to get for this one."""
        return body

    async def send_outcome(self, outcome: Outcome) -> None:
        """Send the frame that ends the call."""
        await self.route.stream.drain()
        self.route.stream.send(outcome.frame)

    def deliver(self, kind: int, body: Any) -> None:
        """Take a DATA or CREDIT frame from the client."""
        match kind, body:
            case wire.DATA, [wire.INPUT, bytes() | memoryview() as data]:
                self._input_credit -= len(data)
                if self._input_credit < 0 or (self._input and not self._input[-1]):
                    raise wire.ProtocolError("input was sent without credit, or after its end")
                self._input.append(data)
            case wire.CREDIT, [wire.STDOUT | wire.STDERR as stream, int(amount)] if amount >= 0:
                self._credits[stream] += amount
            case _:
                raise wire.ProtocolError("a DATA or CREDIT frame is malformed")
        self._changed.unpark_all()

    async def read(self) -> list[wire.Buffer]:
        if self._uncredited:  # Credit comes only now, as the client keeps what has none.
            self._input_credit += self._uncredited
            self._send_credit(self._uncredited)
            self._uncredited = 0
        while not self._input:
            await self._changed.park()
        pieces: list[wire.Buffer] = []
        size = 0
        while self._input and self._input[0] and size < wire.CHUNK_BYTES:
            piece = memoryview(self._input.popleft())
            if len(piece) > wire.CHUNK_BYTES:
                self._input.appendleft(piece[wire.CHUNK_BYTES :])
            pieces.append(piece[: wire.CHUNK_BYTES])
            if self.tap:
                self.tap(wire.INPUT, self._input_offset + size, pieces[-1])
            size += len(pieces[-1])
        self._uncredited = size
        self._input_offset += size
        return pieces

    async def write(self, stream: int, data: wire.Buffer) -> None:
        if self.tap:
            self.tap(stream, self.sent[stream], data)
        # A client that repeats its request has the start of the output already.
        known = min(len(data), max(0, self.resumed[stream] - self.sent[stream]))
        self.sent[stream] += known
        for start in range(known, len(data), wire.CHUNK_BYTES):
            piece = memoryview(data)[start : start + wire.CHUNK_BYTES]
            while self._credits[stream] < len(piece):
                await self._changed.park()
            self._credits[stream] -= len(piece)
            self.sent[stream] += len(piece)
            await self.route.stream.drain()
            self._send_output(stream, piece)

    def _send_credit(self, count: int) -> None:
        self.route.send(wire.CREDIT, (wire.INPUT, count))

    def _send_output(self, stream: int, piece: wire.Buffer) -> None:
        self.route.send_data(stream, piece)

    async def flush(self) -> None:
        await self.route.stream.flush()

    def report(self, progress: Progress) -> None:
        stage, sent_at = self._last_progress
        now = trio.current_time()
        if progress.stage != stage or now - sent_at >= _PROGRESS_INTERVAL_S:
            self._last_progress = (progress.stage, now)
            self.route.send(wire.EVENT, vars(progress))
