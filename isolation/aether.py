"""The daemon's end of a sandbox's channel, and its handles on the operations there.

aether is the sandbox's PID 1. It holds the state of each operation: a command, a session, a file
call or a connection. `_native/aether/op.h` describes that side.
"""

import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Protocol, Self

import trio
from trio.lowlevel import ParkingLot

from dsec.dsecd._native import lib
from dsec.isolation import aether_frames as frames
from dsec.isolation import seccomp
from dsec.isolation.aether_frames import BadFrame, Both, Data, Done, Listed
from libdsec.errors import AlreadyExists, DSecError, NotFound, Unavailable
from libdsec.wire import Buffer

_KILL_TIMEOUT_S = 4.0
_SMALL_RESULT = 4096
_UNSUPPORTED = {
    lib.EVENT_DEVICE_FILE: "mknod",
    lib.EVENT_RAW_SOCKET: "raw socket",
    lib.EVENT_TRANSPARENT_SOCKET: "IP_TRANSPARENT",
    lib.EVENT_FILE_FLAG: "chattr",
}

Defer = Callable[[Callable[[bool], None]], None]
"""A function that takes a handle's release, and later calls it with whether the result arrived."""


class Transport(Protocol):
    """The byte stream that carries the channel. Its methods are those of `Stream`."""

    def send(self, *pieces: Buffer) -> None: ...
    async def drain(self) -> None: ...
    async def receive(self) -> Buffer: ...
    def close(self) -> None: ...


class Aether:
    """The connection to one sandbox's aether.

    Request handlers start operations through it. The sandbox's own task runs `pump`, which delivers
    aether's answers to those operations.
    """

    __slots__ = (
        "_ended",
        "_is_held",
        "_may_hold_for_disk",
        "_ops",
        "_reader",
        "_refusals",
        "_releases",
        "_report",
        "_stream",
        "disk_held_at",
        "is_paused",
        "space_refused_at",
    )

    def __init__(self, stream: Transport) -> None:
        self.is_paused = self._is_held = self._may_hold_for_disk = False
        self.disk_held_at = -math.inf
        """When aether reported that the node's disk ran low while no daemon was connected."""
        self.space_refused_at = -math.inf
        """When aether last refused a modest fallocate because the node's disk was short."""
        self._stream = stream
        self._reader = frames.FrameReader()
        self._ops: dict[bytes, Op] = {}
        self._releases = b""
        self._refusals: list[tuple[str, str, int]] = []
        self._report: Callable[[str, str, int], None] | None = None
        self._ended: Callable[[], DSecError] | None = None

    async def receive(self) -> list[tuple[int, bytes, Buffer]] | None:
        """Return the next frames, or None at the channel's end."""
        data = await self._stream.receive()
        if not data:
            return None
        received = self._reader.feed(data)
        for kind, _, payload in received:
            if kind == lib.FRAME_EVENT:
                self._handle_event(*frames.parse_pair(payload))
        if self._refusals and self._report:
            self.report_refusals(self._report)
        return received

    def _handle_event(self, what: int, times: int) -> None:
        if what == lib.EVENT_DISK_HOLD:
            self.disk_held_at = time.monotonic()
            self._may_hold_for_disk = True
        elif what == lib.EVENT_NO_SPACE:
            self.space_refused_at = time.monotonic()
        elif what in _UNSUPPORTED:
            self._refusals.append(("unsupported", _UNSUPPORTED[what], times))
        else:
            self._refusals.append(("refused_call", seccomp.name_of(what), times))

    def report_refusals(self, report: Callable[[str, str, int], None]) -> None:
        """Call `report` for each refused system call, both those so far and later ones.

        It gets the kind of event, its subject and a count.
        """
        self._report = report
        while self._refusals:
            kind, subject, times = self._refusals.pop(0)
            report(kind, subject, times)

    async def pump(self) -> None:
        """Deliver frames until the channel ends. This may be cancelled and called again."""
        while (received := await self.receive()) is not None:
            for kind, op_id, payload in received:
                if op := self._ops.get(op_id):
                    op.deliver(kind, payload)

    def send(self, frame: bytes, *rest: Buffer) -> None:
        self._stream.send(self._releases + frame, *rest)
        self._releases = b""

    async def start(self, op_id: bytes, frame: bytes, defer: Defer | None = None) -> "Op":
        """Send a frame that starts an operation, and return its handle for use in `async with`.

        With `defer`, the handle's release is handed to that function when the block ends.
        """
        await self._stream.drain()
        self.check()
        if op_id in self._ops:
            raise AlreadyExists("a request with this id is in flight")
        op = self._ops[op_id] = Op(self, op_id, defer)
        self.send(frame)
        return op

    async def join(self, op_id: bytes, target: bytes, defer: Defer | None = None) -> "Op":
        """Return a further handle on the retained operation `target`.

        If there is no such operation, the handle's methods raise NotFound.
        """
        op = await self.start(op_id, frames.frame(lib.FRAME_JOIN, op_id, target), defer)
        op.ends_with_block = False
        return op

    async def listing(self, op_id: bytes) -> list[Listed]:
        """Return the retained processes."""
        async with await self.start(op_id, frames.frame(lib.FRAME_LIST, op_id)) as op:
            op.ends_with_block = False
            return await op.listing()

    async def processes_until(self) -> float:
        """Return the last moment at which the sandbox had a process, on the monotonic clock."""
        op_id = os.urandom(16)
        op = await self.start(op_id, frames.frame(lib.FRAME_ASK_PROCESSES, op_id))
        try:
            return await op.moment()
        finally:
            self.detach(op_id)  # aether has made no handle, so there is none to release

    @property
    def has_operations(self) -> bool:
        """Whether any operation is waiting for an answer from aether."""
        return bool(self._ops)

    def fail_operations(self, error: Callable[[], DSecError]) -> None:
        """Make the operations in flight raise what `error` returns. Later ones are not affected."""
        for op in self._ops.values():
            op.failure = error
            op.changed.unpark_all()

    def parse_done(self, op_id: bytes, payload: Buffer) -> Done:
        return frames.parse_done(payload)

    def forget(self, target: bytes) -> None:
        """End a retained operation, without waiting for its end."""
        op_id = os.urandom(len(target))
        self.send(frames.frame(lib.FRAME_JOIN, op_id, target))
        self.send(frames.control(op_id, lib.CONTROL_FORGET, 0))
        self.release(op_id, True, now=True)

    def set_paused(self, paused: bool) -> None:
        """Have aether freeze the commands and stop the clocks of their timeouts, or undo that."""
        self.is_paused = paused
        self.send(frames.pause(paused, self._is_held))

    def set_held(self, held: bool) -> None:
        """Begin or end a hold, which is like a pause but does not outlast this daemon."""
        self._is_held = held
        self.set_paused(self.is_paused)

    def end_disk_hold(self) -> None:
        """Thaw the processes, if aether has frozen them because the node's disk ran low."""
        if self._may_hold_for_disk:
            self._may_hold_for_disk = False
            self.set_paused(self.is_paused)

    def touch(self) -> None:
        """Reset the sandbox's idle time, which aether keeps for the next daemon."""
        self.release(frames.NO_ID, True, now=True)

    def detach(self, op_id: bytes) -> None:
        """Stop delivering frames to an operation."""
        del self._ops[op_id]

    def release(self, op_id: bytes, delivered: bool, *, now: bool) -> None:
        """Release a handle, and say whether its result was `delivered` to the client.

        Unless `now` is set, the release waits to travel with the next frame, which saves a wake-up.
        """
        self._releases += frames.release(op_id, delivered)
        if now:
            self.send(b"")

    def lost(self, op_id: bytes, message: str) -> DSecError:
        """Return the error for when aether says that it lacks something which it should have."""
        return Unavailable(message)

    def refused(self, failure: int, errno: int) -> DSecError:
        return Unavailable(f"aether refused a request: failure and errno {failure, errno}")

    def check(self) -> None:
        """Raise the error that the channel was closed with, if it has been closed."""
        if self._ended is not None:
            raise self._ended()

    def close(self, error: Callable[[], DSecError]) -> None:
        """Close the channel. Operations in flight, and later ones, raise what `error` returns."""
        self._ended = error
        self._stream.close()
        for op in self._ops.values():
            op.changed.unpark_all()


class Op:
    """A handle on one operation in aether.

    Leaving `async with` releases the handle. If `ends_with_block` is set, that also kills the
    operation, unless it is done.
    """

    def __init__(self, aether: Aether, op_id: bytes, defer: Defer | None) -> None:
        self.ends_with_block = True
        self.changed = ParkingLot()
        self.failure: Callable[[], DSecError] | None = None
        self._moment: float | None = None
        self._aether = aether
        self._id = op_id
        self._defer = defer
        self._pid: int | None = None
        self._done: Done | None = None
        self._data: dict[int, Data] = {}
        self._both: Both | None = None
        self._wrote: bool | None = None
        self._listing: list[Listed] | None = None
        self._refusal: tuple[int, int] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            if self._done is None and self.ends_with_block:
                timeout_s = 0 if self._aether.is_paused else _KILL_TIMEOUT_S
                with trio.move_on_after(timeout_s, shield=True):
                    await self.kill()
        except DSecError:
            pass  # it is gone either way
        finally:
            self._aether.detach(self._id)
            if self._defer:
                self._defer(self._release)
            else:
                self._release(True)

    def _release(self, delivered: bool) -> None:
        done = self._done
        small = done and done.outputs[0].total + done.outputs[1].total <= _SMALL_RESULT
        self._aether.release(self._id, delivered, now=not small)

    def deliver(self, kind: int, payload: Buffer) -> None:
        """Store a frame that aether sent for this handle, and wake whoever waits for it."""
        if kind == lib.FRAME_DONE:
            self._done = self._aether.parse_done(self._id, payload)
        elif kind == lib.FRAME_DATA:
            data = frames.parse_data(payload)
            self._data[data.stream] = data
        elif kind == lib.FRAME_BOTH:
            self._both = frames.parse_both(payload)
        elif kind == lib.FRAME_WROTE:
            self._wrote = frames.parse_wrote(payload)[1]
        elif kind == lib.FRAME_ACCEPTED:
            self._pid = frames.parse_number(payload)
        elif kind == lib.FRAME_LISTING:
            self._listing = frames.parse_listing(payload)
        elif kind == lib.FRAME_PROCESSES_UNTIL:
            self._moment = frames.parse_moment(payload)
        elif kind == lib.FRAME_REFUSED:
            self._refusal = self._refusal or frames.parse_pair(payload)
        else:
            raise BadFrame(f"frame type {kind} is out of place")
        self.changed.unpark_all()

    async def _wait(self) -> None:
        """Wait for the next frame, or raise the reason why none will come."""
        self._aether.check()
        if self.failure:
            raise self.failure()
        if self._refusal is None:
            await self.changed.park()
        elif self._refusal[0] == lib.FAILURE_UNKNOWN_OP:
            raise NotFound("the sandbox has no such process or connection, or no longer")
        elif self._refusal[0] == lib.FAILURE_FORGOTTEN:
            raise self.lost("the call was ended when its client was lost, and is not run again")
        else:
            raise self._aether.refused(*self._refusal)

    def lost(self, message: str) -> DSecError:
        return self._aether.lost(self._id, message)

    async def accepted(self) -> int | Done:
        """Return a retained operation's pid once it has started, or its result if it never does."""
        while self._pid is None:
            if self._done is not None:
                return self._done
            await self._wait()
        return self._pid

    async def result(self) -> Done:
        while self._done is None:
            await self._wait()
        return self._done

    async def collect(self, deadline: trio.CancelScope) -> Done | None:
        """Return a retained operation's result, or None if `deadline` is cancelled first.

        Once the result has been collected, aether may drop it in favour of newer ones.
        """
        self._aether.send(frames.frame(lib.FRAME_WAIT, self._id))
        with deadline:
            return await self.result()
        await self.control(lib.CONTROL_NONE)  # the result may have been on its way
        return self._done

    async def kill(self) -> Done:
        self._aether.send(frames.frame(lib.FRAME_KILL, self._id))
        return await self.result()

    def forget(self) -> None:
        """Stop retaining the operation, so that it ends once its first handle has been released."""
        self._aether.send(frames.control(self._id, lib.CONTROL_FORGET, 0))

    async def control(self, action: int, argument: int = 0) -> None:
        """Send a CONTROL frame, and wait until aether has handled it."""
        self._pid = None
        self._aether.send(frames.control(self._id, action, argument))
        while self._pid is None:
            await self._wait()

    async def moment(self) -> float:
        while self._moment is None:
            await self._wait()
        return self._moment

    async def listing(self) -> list[Listed]:
        while self._listing is None:
            await self._wait()
        return self._listing

    async def write(self, offset: int, data: Sequence[Buffer], *, last: bool) -> bool:
        """Write input, and return True once it has been taken, or False if it has been closed."""
        self._wrote = None
        self._aether.send(frames.write_head(self._id, offset, sum(map(len, data)), last), *data)
        while self._wrote is None:
            await self._wait()
        return self._wrote

    async def read(self, stream: int, offset: int, max_size: int) -> Data:
        """Wait for output at `offset`, or for the first that is retained beyond it.

        The content is empty at the stream's end.
        """
        self._aether.send(frames.read(self._id, stream, offset, max_size))
        while stream not in self._data:
            await self._wait()
        return self._data.pop(stream)

    async def read_both(self, offsets: tuple[int, int], *, wait: bool) -> Both:
        """Return the output beyond these offsets. With `wait`, wait for some, or for the end."""
        self._both = None
        self._aether.send(frames.read_both(self._id, offsets, wait))
        while self._both is None:
            await self._wait()
        return self._both

    async def read_within(
        self, deadline: trio.CancelScope, stream: int, offset: int, max_size: int
    ) -> Data | None:
        """Read as `read` does, but return None if `deadline` is cancelled first."""
        with deadline:
            return await self.read(stream, offset, max_size)
        await self.control(lib.CONTROL_NONE)  # the data may have been on its way
        return self._data.pop(stream, None)
