"""An aether that the guest's root can replace. Nothing that it says can earn a retry."""

import dataclasses
import os
import time
from collections import deque
from collections.abc import Callable
from errno import ENOMEM
from typing import Protocol

import trio

from dsec.dsecd._native import lib
from dsec.isolation import aether_frames as frames
from dsec.isolation.aether import Aether, Defer, Op
from dsec.isolation.aether_frames import BadFrame
from dsec.isolation.vm.channel import GuestChannel
from libdsec.errors import DSecError, SandboxEnded
from libdsec.wire import Buffer

PATIENCE_S = 60
"""For a sign of life, and beyond a command's timeout. Only time in which it could run counts."""
_BEAT_S = 5
_MOST_REMEMBERED = 2 * lib.AETHER_MAX_KEPT
_ANSWERS_TO_A_FRAME, _FREE_FRAMES = 4, 4096
_REPEATS_WITHIN_NS = 600 * 10**9  # of an adoption
_LONGEST_NS = 86400 * 10**9


class Host(Protocol):
    def break_off(self, cause: str) -> None:
        """Ends the VM, by its own fault."""

    def stalled_ns(self) -> int:
        """How long it has waited for a CPU, by causes outside its limits."""

    def memory_stalled_ns(self) -> int: ...
    def note_use(self) -> None: ...
    def note_paused(self, paused: bool) -> None: ...


@dataclasses.dataclass(slots=True)
class _Start:
    at_ns: int
    stalled_ns: int
    memory_stalled_ns: int
    timeout_s: float | None
    left_s: float | None
    may_be_older: bool
    """An earlier daemon may have begun it."""
    first_result: bytearray = dataclasses.field(default_factory=bytearray)
    """Its packed numbers, which all its handles share."""


class GuestAether(Aether):
    def __init__(self, channel: GuestChannel, host: Host, *, is_adopted: bool) -> None:
        super().__init__(channel)
        self.closed = trio.Event()
        self.waits = 0
        """How many of the daemon's own requests the guest owes an answer."""
        self.is_stopped = False
        """While the daemon keeps the guest from running."""
        self.has_hung = False
        self._channel, self._host = channel, host
        self._repeats_until_ns = time.monotonic_ns() + _REPEATS_WITHIN_NS if is_adopted else 0
        self._undelivered = deque[bytes](maxlen=_MOST_REMEMBERED)
        self._starts: dict[bytes, _Start] = {}
        self._credit = _FREE_FRAMES
        self._is_awaited = trio.Event()

    def send(self, frame: bytes, *rest: Buffer) -> None:
        self._credit += _ANSWERS_TO_A_FRAME
        self._host.note_use()
        super().send(frame, *rest)

    def set_paused(self, paused: bool) -> None:
        self._host.note_paused(paused)
        super().set_paused(paused)

    def release(self, op_id: bytes, delivered: bool, *, now: bool) -> None:
        if not delivered:
            self._undelivered.append(op_id)
        super().release(op_id, delivered, now=now)

    def close(self, error: Callable[[], DSecError]) -> None:
        super().close(error)
        self.closed.set()

    def lost(self, op_id: bytes, message: str) -> DSecError:
        start = self._starts.get(op_id)
        if op_id in self._undelivered or not start or start.at_ns < self._repeats_until_ns:
            return super().lost(op_id, message)
        return self._break_off(message)

    def refused(self, failure: int, errno: int) -> DSecError:
        return self._break_off(str(super().refused(failure, errno)))

    def _break_off(self, message: str) -> DSecError:
        self._host.break_off(cause := f"its aether is out of order: {message}")
        return SandboxEnded(f"the sandbox has ended: {cause}", "guest_broken", "agent")

    async def start(self, op_id: bytes, frame: bytes, defer: Defer | None = None) -> Op:
        op = await super().start(op_id, frame, defer)
        timeout_s, now = frames.timeout_of(frame), time.monotonic_ns()
        stalls = (self._host.stalled_ns(), self._host.memory_stalled_ns())
        left_s = timeout_s and 2 * timeout_s
        start = _Start(now, *stalls, timeout_s, left_s, now < self._repeats_until_ns)
        self._starts.setdefault(op_id, start)
        if len(self._starts) > _MOST_REMEMBERED + len(self._ops):
            del self._starts[next(each for each in self._starts if each not in self._ops)]
        self.stir()
        return op

    async def join(self, op_id: bytes, target: bytes, defer: Defer | None = None) -> Op:
        op = await super().join(op_id, target, defer)
        if start := self._starts.pop(target, None):
            self._starts[target] = start
            self._starts[op_id] = dataclasses.replace(start, left_s=None)
        else:
            self._starts[op_id].may_be_older = True
        return op

    def _by_the_hosts_clock(self, op_id: bytes, payload: Buffer) -> Buffer:
        done, now = frames.parse_done(payload), time.monotonic_ns()
        if done.failure > lib.FAILURE_TOO_MANY or (
            done.failure in (lib.FAILURE_UNKNOWN_OP, lib.FAILURE_BAD_FRAME)
            or (done.failure == lib.FAILURE_PLATFORM and done.errno != ENOMEM)
        ):
            raise BadFrame(f"it cannot start work: {os.strerror(done.errno & 0xFFF)}")
        start = self._starts[op_id]
        asked, start.left_s, duration = start.at_ns, None, done.duration_ns
        if start.may_be_older:
            asked = min(
                asked, now - min(max(0, done.finished_ns - done.asked_ns), _LONGEST_NS, now)
            )
        if done.ending == lib.ENDED_BY_TIMEOUT:  # or any stall would be most of it
            duration = max(duration, int(start.timeout_s * 1e9) if start.timeout_s else now - asked)
        done = done._replace(
            asked_ns=asked,
            finished_ns=now,
            duration_ns=duration,
            stalled_ns=max(0, self._host.stalled_ns() - start.stalled_ns),
            memory_stalled_ns=max(0, self._host.memory_stalled_ns() - start.memory_stalled_ns),
        )
        start.first_result[:] = start.first_result or frames.numbers_of(done)
        return bytes(start.first_result) + payload[len(start.first_result) :]

    async def pump(self) -> None:
        try:
            await super().pump()
        except BadFrame as error:
            self._break_off(str(error))

    async def receive(self) -> list[tuple[int, bytes, Buffer]] | None:
        if not (data := await self._channel.receive()):
            return None
        received = self._reader.feed(data)
        self._credit -= len(received)
        if self._credit < 0:
            raise BadFrame("it sends what was not asked for")
        for index, (kind, op_id, payload) in enumerate(received):
            if kind == lib.FRAME_DONE and op_id in self._ops:
                received[index] = kind, op_id, self._by_the_hosts_clock(op_id, payload)
        return received

    def stir(self) -> None:
        self._is_awaited.set()

    async def watch(self) -> None:
        """Ends a guest that is awaited, and does not answer."""
        silent_s = 0.0

        def waited_s() -> float:
            return (self._host.stalled_ns() + self._host.memory_stalled_ns()) / 1e9

        while not self.has_hung:
            if not self.waits and (self.is_paused or not self._ops):
                self._is_awaited, silent_s = trio.Event(), 0
                await self._is_awaited.wait()
            heard, before_s = self._channel.heard, waited_s()
            if silent_s and not self.waits:
                self._credit += 1
                self._channel.send(frames.frame(lib.FRAME_LIST, os.urandom(16)))
            await trio.sleep(_BEAT_S)
            ran_s = max(0, _BEAT_S - (waited_s() - before_s))
            if self.is_stopped or (self.is_paused and not self.waits):
                continue
            silent_s = 0 if self._channel.heard != heard else silent_s + ran_s
            self.has_hung = silent_s > PATIENCE_S
            if self._ops:
                self._host.note_use()
            for start in () if self.waits else map(self._starts.get, self._ops):
                if start and start.left_s is not None:
                    start.left_s -= ran_s
                    self.has_hung |= start.left_s < -PATIENCE_S
        silence = f"it has not answered for {PATIENCE_S} s"
        self._host.break_off(silence if silent_s > PATIENCE_S else "its aether let a timeout pass")
