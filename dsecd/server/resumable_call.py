"""A call that outlives its connection, so that its client can resume it on another."""

import math
from collections import deque
from typing import Any, NamedTuple

import trio

from dsec.dsecd.common.stream import ByteStream
from dsec.dsecd.core.budget import UnreadResults
from dsec.dsecd.core.call import ClientCall, Outcome, ReplyRoute
from dsec.dsecd.core.undos import Undo
from dsec.dsecd.core.usage import Caller
from dsec.dsecd.server.requests import Request
from libdsec import wire
from libdsec.errors import CANCELLED, Unavailable, error_to_wire

_OUTPUTS = (wire.STDOUT, wire.STDERR)
_ABANDONED = error_to_wire(Unavailable("the call was ended when its client was lost"))


class _Tail(NamedTuple):
    """The end of one output, which the client had not credited when the call ended."""

    stream: int
    offset: int
    data: bytes


class Answer(NamedTuple):
    """All that a client may still lack of a call that has ended."""

    operation: str
    kind: int
    body: Any
    tails: tuple[_Tail, ...]
    undo: Undo | None
    size: int
    """The bytes of the last frame and of the tails."""

    def covers(self, resumed: list[int]) -> bool:
        """Return whether this has all the output that a client at those offsets lacks."""
        return all(resumed[tail.stream] >= tail.offset for tail in self.tails)

    def send(self, route: ReplyRoute, resumed: list[int]) -> None:
        """Send the output from those offsets on, and then the reply or the error."""
        for tail in self.tails:
            for at in range(resumed[tail.stream] - tail.offset, len(tail.data), wire.CHUNK_BYTES):
                route.send_data(tail.stream, memoryview(tail.data)[at : at + wire.CHUNK_BYTES])
        route.send(self.kind, self.body)


class ResumableCall(ClientCall):
    """Retains its output until the client has credited it, so that it can be sent again.

    The flow-control window bounds how much that is.
    """

    def __init__(
        self,
        route: ReplyRoute,
        request: Request,
        caller: Caller,
        unread: UnreadResults,
        earlier_ended: trio.Event | None,
    ) -> None:
        super().__init__(route, request.id, request.resumed, unread)
        self.caller = caller
        self.operation = request.operation
        self.has_lost_route = False
        """Whether it has lost its route, and waits for its client to come back."""
        self.abandon_at = math.inf
        """When it is cancelled, unless its client has come back."""
        self.is_abandoned = False
        """Whether it was cancelled because its client had gone."""
        self.ended = trio.Event()
        self.answer: Answer | None = None
        self._earlier_ended = earlier_ended
        self._retained: dict[int, deque[wire.Buffer]] = {}
        self._retained_from = [*self.resumed]
        """For each output, the offset of the first byte that is retained."""
        self._input_received = self.resumed[wire.INPUT]
        self._input_credited = self.resumed[wire.INPUT]
        self._input_to_skip = 0
        """How much input a client that has come back will send for the second time."""
        self._has_all_input = False

    def is_attached_to(self, stream: ByteStream, number: int) -> bool:
        return not self.has_lost_route and super().is_attached_to(stream, number)

    async def wait_to_start(self) -> None:
        """Wait for the end of the earlier attempt that this call replaces, if there is one."""
        if self._earlier_ended:
            await self._earlier_ended.wait()

    def translate_error(self, body: dict[str, Any]) -> dict[str, Any]:
        """Tell abandonment from a cancellation."""
        if body is CANCELLED and self.is_abandoned:
            return _ABANDONED
        return body

    async def send_outcome(self, outcome: Outcome) -> None:
        """Save the outcome for a client that comes back, and send it without waiting."""
        tails = tuple(
            _Tail(stream, self._retained_from[stream], b"".join(self._retained.pop(stream, ())))
            for stream in _OUTPUTS
        )
        self.answer = Answer(
            operation=self.operation,
            kind=outcome.kind,
            body=outcome.body,
            tails=tails,
            undo=self.undo_of_reply,
            size=len(outcome.frame) + sum(len(tail.data) for tail in tails),
        )
        self.route.stream.send(outcome.frame)

    def deliver(self, kind: int, body: Any) -> None:
        """Skip input that has come before, and free output that the client has credited."""
        match kind, body:
            case wire.DATA, [wire.INPUT, bytes() | memoryview() as data]:
                skipped = min(self._input_to_skip, len(data))
                self._input_to_skip -= skipped
                if self._has_all_input or (data and skipped == len(data)):
                    return
                body = [wire.INPUT, data[skipped:]]
                self._input_received += len(data) - skipped
                self._has_all_input = not data
            case wire.CREDIT, [wire.STDOUT | wire.STDERR as stream, int(amount)] if (
                type(stream) is int
            ):
                body = [stream, self._free_output(stream, amount)]
        super().deliver(kind, body)

    def can_resume_from(self, resumed: list[int]) -> bool:
        """Return whether a client at those offsets can go on without a gap in any stream."""
        has_output = all(resumed[stream] >= self._retained_from[stream] for stream in _OUTPUTS)
        return has_output and resumed[wire.INPUT] <= self._input_credited

    def resume(self, route: ReplyRoute, resumed: list[int]) -> None:
        """Move the call to a new route, and send what a client at those offsets has missed."""
        self.route = route
        self.has_lost_route = False
        self.abandon_at = math.inf
        if self.answer:
            self.answer.send(route, resumed)
            return
        self._input_to_skip = self._input_received - resumed[wire.INPUT]
        if missed_credit := self._input_credited - resumed[wire.INPUT]:
            super()._send_credit(missed_credit)
        for stream in _OUTPUTS:
            self.deliver(wire.CREDIT, [stream, resumed[stream] - self._retained_from[stream]])
            for piece in self._retained.get(stream, ()):
                route.send_data(stream, piece)

    def _send_credit(self, count: int) -> None:
        self._input_credited += count
        super()._send_credit(count)

    def _send_output(self, stream: int, piece: wire.Buffer) -> None:
        self._retained.setdefault(stream, deque()).append(piece)
        super()._send_output(stream, piece)

    def _free_output(self, stream: int, count: int) -> int:
        """Drop up to `count` retained bytes of an output, and return how many were dropped."""
        retained = self._retained.get(stream)
        freed = 0
        while retained and freed < count:
            piece = retained.popleft()
            taken = min(len(piece), count - freed)
            if taken < len(piece):
                retained.appendleft(memoryview(piece)[taken:])
            freed += taken
        self._retained_from[stream] += freed
        return freed
