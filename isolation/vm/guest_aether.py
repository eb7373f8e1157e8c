"""The daemon's connection to an aether that runs in a guest, where root can replace it.

Nothing that such an aether says may earn the agent a retry. So the host measures times and waits
itself, and ends a guest that breaks the protocol or stops answering.
"""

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
from dsec.isolation.aether_frames import BadFrame, Done
from dsec.isolation.vm.channel import GuestChannel
from dsec.isolation.vm.guest_clock import CreditMeter, HostCounters
from libdsec.errors import DSecError, SandboxEnded
from libdsec.wire import Buffer

TIMEOUT_S = 60
"""How long a guest may be silent, or late in ending a command. Only time when it can run counts."""
_WATCH_INTERVAL_S = 5
_MAX_REMEMBERED = 2 * lib.AETHER_MAX_RETAINED
# A guest may send this many frames unasked, and a few more for each frame that it is sent.
_FREE_FRAMES = 4096
_ANSWERS_TO_A_FRAME = 4
_REPEATS_WITHIN_NS = 600 * 10**9
"""For how long after an adoption a request may repeat one that the earlier daemon began."""
_MAX_AGE_NS = 86400 * 10**9
_CREDITS_IN_A_TIMEOUT = 10
_MIN_CREDIT_INTERVAL_S = 0.5
_MIN_CREDIT_NS = 10**7
_ANSWER_DELAY_S = 0.005
"""This delay bounds the work that a guest can cause by asking for credit again and again."""
_MIN_STALL_NS = 10**9


class AetherHost(Protocol):
    """What a `GuestAether` needs from the VM that it runs in."""

    def end_as_broken(self, cause: str) -> None:
        """End the VM because its guest has misbehaved, which is the agent's fault."""

    def counters(self) -> HostCounters:
        """Read what the VM has used and waited for so far."""

    def note_use(self) -> None:
        """Record, for the next daemon, that the VM is in use now."""

    def note_paused(self, paused: bool) -> None:
        """Record, for the next daemon, whether the VM is paused."""


@dataclasses.dataclass(slots=True)
class _Start:
    """What the host knew when an operation started, against which it checks the guest's result."""

    counters: HostCounters
    any_timeout_s: float | None
    timeout_s: float | None
    left_s: float | None
    """The time until the watchdog takes it for late. This starts at twice its timeout."""
    may_be_older: bool
    """Whether an earlier daemon may have begun it."""
    first_result: list[Done] = dataclasses.field(default_factory=list)
    """Once it has ended, the numbers that all its handles share."""

    @property
    def at_ns(self) -> int:
        return self.counters.wall_ns


class GuestAether(Aether):
    """An `Aether` that distrusts the other end.

    Its owner runs two tasks for it: `watch`, which is the watchdog, and `give_credit`.
    """

    def __init__(self, channel: GuestChannel, host: AetherHost, *, is_adopted: bool) -> None:
        super().__init__(channel)
        self.closed = trio.Event()
        self.unanswered_requests = 0
        """How many of the daemon's own requests the guest owes an answer."""
        self.is_stopped = False
        """Whether the daemon has told QEMU to stop the guest."""
        self.freezes = 0
        """For how many reasons the daemon keeps QEMU itself frozen."""
        self.has_hung = False
        self._channel = channel
        self._host = host
        self._repeats_until_ns = time.monotonic_ns() + _REPEATS_WITHIN_NS if is_adopted else 0
        self._undelivered = deque[bytes](maxlen=_MAX_REMEMBERED)
        self._starts: dict[bytes, _Start] = {}
        self._frame_allowance = _FREE_FRAMES
        self._is_awaited = trio.Event()
        self._credit_is_due = trio.Event()
        self._is_asked_for_credit = False

    def send(self, frame: bytes, *rest: Buffer) -> None:
        self._frame_allowance += _ANSWERS_TO_A_FRAME
        self._host.note_use()
        super().send(frame, *rest)

    def set_paused(self, paused: bool) -> None:
        self._host.note_paused(paused)
        super().set_paused(paused)

    def release(self, op_id: bytes, delivered: bool, *, now: bool) -> None:
        if not delivered:
            self._undelivered.append(op_id)
        super().release(op_id, delivered, now=now)

    def expect_refusal(self, op_id: bytes) -> None:
        """Note that a request is a repeat, so that the guest may refuse it as one that it had."""
        self._undelivered.append(op_id)

    def close(self, error: Callable[[], DSecError]) -> None:
        super().close(error)
        self.closed.set()

    def lost(self, op_id: bytes, message: str) -> DSecError:
        start = self._starts.get(op_id)
        if op_id in self._undelivered or not start or start.at_ns < self._repeats_until_ns:
            return super().lost(op_id, message)
        return self._end_as_broken(message)

    def refused(self, failure: int, errno: int) -> DSecError:
        return self._end_as_broken(str(super().refused(failure, errno)))

    def _end_as_broken(self, message: str) -> DSecError:
        """End the VM, and return the error for the call that found its aether out of order."""
        cause = f"its aether is out of order: {message}"
        self._host.end_as_broken(cause)
        return SandboxEnded(f"the sandbox has ended: {cause}", "guest_broken", "agent")

    async def start(self, op_id: bytes, frame: bytes, defer: Defer | None = None) -> Op:
        op = await super().start(op_id, frame, defer)
        timeout_s = frames.timeout_of(frame)
        counters = self._host.counters()
        start = _Start(
            counters=counters,
            any_timeout_s=frames.any_timeout_of(frame),
            timeout_s=timeout_s,
            left_s=timeout_s and 2 * timeout_s,
            may_be_older=counters.wall_ns < self._repeats_until_ns,
        )
        if start.any_timeout_s:
            self._credit_is_due.set()
        self._starts.setdefault(op_id, start)
        if len(self._starts) > _MAX_REMEMBERED + len(self._ops):
            del self._starts[next(each for each in self._starts if each not in self._ops)]
        self.wake_watchdog()
        return op

    async def join(self, op_id: bytes, target: bytes, defer: Defer | None = None) -> Op:
        op = await super().join(op_id, target, defer)
        if start := self._starts.pop(target, None):
            self._starts[target] = start
            self._starts[op_id] = dataclasses.replace(start, left_s=None)
            self._credit_is_due.set()
        else:
            self._starts[op_id].may_be_older = True
        return op

    def parse_done(self, op_id: bytes, payload: Buffer) -> Done:
        """Parse a result, and put the host's own times and waits in the place of the guest's."""
        done = frames.parse_done(payload)
        now = time.monotonic_ns()
        if done.failure > lib.FAILURE_TOO_MANY or (
            done.failure in (lib.FAILURE_UNKNOWN_OP, lib.FAILURE_BAD_FRAME)
            or (done.failure == lib.FAILURE_PLATFORM and done.errno != ENOMEM)
        ):
            raise BadFrame(f"it cannot start work: {os.strerror(done.errno & 0xFFF)}")
        start = self._starts[op_id]
        start.left_s = None
        asked = start.at_ns
        if start.may_be_older:
            reported_age = min(max(0, done.finished_ns - done.asked_ns), _MAX_AGE_NS, now)
            asked = min(asked, now - reported_age)
        duration = done.duration_ns
        if done.ending == lib.ENDED_BY_TIMEOUT:
            # A guest that understated the duration could make any stall seem to be most of it.
            duration = max(duration, int(start.timeout_s * 1e9) if start.timeout_s else now - asked)
        used = self._host.counters().since(start.counters)
        waits = frames.Waits(
            io_ns=used.io_ns,
            # The host cannot see whether the guest's programs stood still while they waited.
            io_moved_on_at_ns=asked if used.io_ns >= _MIN_STALL_NS else 0,
            daemon_ns=0,
            daemon_moved_on_at_ns=0,
            aether_stalled_ns=0,
            was_starved=bool(start.any_timeout_s and used.is_starved(start.any_timeout_s)),
        )
        if not start.first_result:
            no_output = frames.Output(0, 0, b"")
            first = done._replace(
                asked_ns=asked,
                finished_ns=now,
                duration_ns=duration,
                stalled_ns=used.uncounted_ns,
                memory_stalled_ns=used.memory_stalled_ns,
                outputs=(no_output, no_output),
                waits=waits,
            )
            start.first_result.append(first)
        return start.first_result[0]._replace(outputs=done.outputs)

    async def pump(self) -> None:
        try:
            await super().pump()
        except BadFrame as error:
            self._end_as_broken(str(error))

    async def receive(self) -> list[tuple[int, bytes, Buffer]] | None:
        if not (data := await self._channel.receive()):
            return None
        received = self._reader.feed(data)
        self._frame_allowance -= len(received)
        if self._frame_allowance < 0:
            raise BadFrame("it sends what was not asked for")
        for kind, _, payload in received:
            if kind == lib.FRAME_EVENT and frames.parse_pair(payload)[0] == lib.EVENT_TIME_IS_UP:
                self._is_asked_for_credit = True
                self._credit_is_due.set()
        return received

    def wake_watchdog(self) -> None:
        self._is_awaited.set()

    def _running_clocks(self) -> list[tuple[HostCounters, float]]:
        """Return the first counters and the timeout of each awaited command that has a timeout."""
        return [
            (start.counters, start.any_timeout_s)
            for start in self._awaited_starts()
            if start.any_timeout_s and not start.first_result
        ]

    def _awaited_starts(self) -> list[_Start]:
        return [self._starts[op_id] for op_id in self._ops if op_id in self._starts]

    async def give_credit(self) -> None:
        """Tell the guest how long it has waited for a CPU, while its commands have timeouts."""
        while True:
            await self._credit_is_due.wait()
            meter = CreditMeter(self._host.counters())
            while (clocks := self._running_clocks()) or self._is_asked_for_credit:
                self._credit_is_due = trio.Event()
                if not self._is_asked_for_credit:
                    interval_s = min(timeout_s for _, timeout_s in clocks) / _CREDITS_IN_A_TIMEOUT
                    interval_s = min(max(interval_s, _MIN_CREDIT_INTERVAL_S), _WATCH_INTERVAL_S)
                    with trio.move_on_after(interval_s):
                        await self._credit_is_due.wait()
                await trio.sleep(_ANSWER_DELAY_S)
                self._send_credit(meter, clocks)
            self._credit_is_due = trio.Event()

    def _send_credit(self, meter: CreditMeter, clocks: list[tuple[HostCounters, float]]) -> None:
        now = self._host.counters()
        credit_ns = meter.take(now)
        if any(now.since(began).is_starved(timeout_s) for began, timeout_s in clocks):
            credit_ns = 0
        is_answer, self._is_asked_for_credit = self._is_asked_for_credit, False
        is_running = not (self.is_stopped or self.freezes or self.is_paused)
        if is_running and (is_answer or credit_ns >= _MIN_CREDIT_NS):
            self.send(frames.credit(credit_ns, is_answer=is_answer))

    async def watch(self) -> None:
        """End the guest if it does not answer while it is awaited, or lets a timeout pass.

        While nothing is awaited, this has no timer, and waits for `wake_watchdog`.
        """
        silent_s = 0.0
        while not self.has_hung:
            if not self.unanswered_requests and (self.is_paused or not self._ops):
                self._is_awaited = trio.Event()
                silent_s = 0
                await self._is_awaited.wait()
            count_before = self._channel.received_count
            before = self._host.counters()
            if silent_s and not self.unanswered_requests:  # Ask for a sign of life.
                self._frame_allowance += 1
                self._channel.send(frames.frame(lib.FRAME_LIST, os.urandom(16)))
            await trio.sleep(_WATCH_INTERVAL_S)
            used = self._host.counters().since(before)
            ran_s = max(0, _WATCH_INTERVAL_S - (used.uncounted_ns + used.memory_stalled_ns) / 1e9)
            if self.is_stopped or self.freezes or (self.is_paused and not self.unanswered_requests):
                continue
            silent_s = 0 if self._channel.received_count != count_before else silent_s + ran_s
            self.has_hung = silent_s > TIMEOUT_S
            if self._ops:
                self._host.note_use()
            if self.unanswered_requests:
                continue
            for start in self._awaited_starts():
                if start.left_s is not None:
                    start.left_s -= ran_s
                    if start.left_s < -TIMEOUT_S:
                        self.has_hung = True
        silence = f"it has not answered for {TIMEOUT_S} s"
        cause = silence if silent_s > TIMEOUT_S else "its aether let a timeout pass"
        self._host.end_as_broken(cause)
