"""A call that outlives its coordinator. Its client takes it up again through another."""

import math
from collections import deque
from typing import Any, NamedTuple

import trio

from dsec.dsecd.common.stream import ByteStream
from dsec.dsecd.core.call import ClientCall
from dsec.dsecd.core.undos import Undo
from dsec.dsecd.core.usage import Caller
from libdsec import wire

_OUTPUTS = (wire.STDOUT, wire.STDERR)


class Seat(NamedTuple):
    """Where a call's frames go."""

    stream: ByteStream
    number: int


class Answer(NamedTuple):
    """All that a client may still lack of a call that has ended."""

    operation: str
    kind: int
    body: object
    starts: tuple[int, ...]
    """Of each output's `rests`."""
    rests: tuple[bytes, ...]
    undo: Undo | None

    def has(self, resumed: list[int]) -> bool:
        return all(resumed[n] >= start for n, start in zip(_OUTPUTS, self.starts, strict=True))

    def send(self, seat: Seat, resumed: list[int]) -> None:
        for stream, start, rest in zip(_OUTPUTS, self.starts, self.rests, strict=True):
            for at in range(resumed[stream] - start, len(rest), wire.CHUNK_BYTES):
                piece = memoryview(rest)[at : at + wire.CHUNK_BYTES]
                seat.stream.send(wire.data_head(seat.number, stream, len(piece)), piece)
        seat.stream.send(wire.encode(self.kind, seat.number, self.body))


class RelayedCall(ClientCall):
    """It keeps its output until that is credited, which the window bounds."""

    sees_all = False

    def __init__(
        self, seat: Seat, request_id: bytes, resumed: list[int] | None, caller: Caller, name: str
    ) -> None:
        super().__init__(*seat, request_id, resumed)
        self.caller, self.operation = caller, name
        self.seat: Seat | None = seat
        self.given_up_at = math.inf
        """When it is cancelled, unless its client has come back."""
        self.is_dropped = False
        """It was cancelled because its client had gone."""
        self.ended = trio.Event()
        self.answer: Answer | None = None
        self.answer_bytes = 0
        self._starts = [*self.resumed]
        self._kept: dict[int, deque[wire.Buffer]] = {}
        self._received = self._credited = self.resumed[wire.INPUT]
        self._to_skip, self._has_all_input = 0, False

    def _credit(self, count: int) -> None:
        self._credited += count
        super()._credit(count)

    def _send(self, stream: int, piece: wire.Buffer) -> None:
        self._kept.setdefault(stream, deque()).append(piece)
        super()._send(stream, piece)

    def _let_go(self, stream: int, count: int) -> None:
        kept = self._kept.get(stream)
        while kept and count > 0:
            piece = kept.popleft()
            if len(piece) > count:
                kept.appendleft(memoryview(piece)[count:])
            self._starts[stream] += min(count, len(piece))
            count -= len(piece)

    def deliver(self, kind: int, body: Any) -> None:
        match kind, body:
            case wire.DATA, [wire.INPUT, bytes() | memoryview() as data]:
                skipped = min(self._to_skip, len(data))
                self._to_skip -= skipped
                if self._has_all_input or (data and skipped == len(data)):
                    return
                body = [wire.INPUT, data[skipped:]]
                self._received += len(data) - skipped
                self._has_all_input = not data
            case wire.CREDIT, [wire.STDOUT | wire.STDERR as stream, int(amount)] if (
                type(stream) is int
            ):
                start = self._starts[stream]
                self._let_go(stream, amount)
                body = [stream, self._starts[stream] - start]
        super().deliver(kind, body)

    def can_go_on_from(self, resumed: list[int]) -> bool:
        return all(resumed[n] >= self._starts[n] for n in _OUTPUTS) and (
            resumed[wire.INPUT] <= self._credited
        )

    def move_to(self, seat: Seat, resumed: list[int]) -> None:
        """Its client has come back, with that much of each stream."""
        self.seat, self.given_up_at = seat, math.inf
        self._stream, self.number = seat
        if self.answer:
            self.answer.send(seat, resumed)
            return
        self._to_skip = self._received - resumed[wire.INPUT]
        if unheard := self._credited - resumed[wire.INPUT]:
            super()._credit(unheard)
        for stream in _OUTPUTS:
            self.deliver(wire.CREDIT, [stream, resumed[stream] - self._starts[stream]])
            for piece in self._kept.get(stream, ()):
                super()._send(stream, piece)

    def end(self, kind: int, body: object) -> None:
        frame = wire.encode(kind, self.number, body)
        rests = tuple(b"".join(self._kept.pop(stream, ())) for stream in _OUTPUTS)
        undo = self.undo if kind == wire.REPLY else None
        self.answer = Answer(self.operation, kind, body, (*self._starts[1:],), rests, undo)
        self.answer_bytes = len(frame) + sum(map(len, rests))
        self._stream.send(frame)
