"""The daemon's end of a guest's virtio-serial port, whose packets `guest/packets.h` defines."""

import contextlib
import os
import socket
import struct
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import trio

from dsec.dsecd._native import lib
from dsec.dsecd.common.stream import Stream
from dsec.isolation import plan
from dsec.isolation.plan import Action
from libdsec import sockets
from libdsec.wire import Buffer

_HEADER = struct.Struct("<BBH")
_ANSWER = struct.Struct("<II")
_END = bytes([lib.PACKET_END])
# A guest that sends more packets than this at once is delayed for each, so that it cannot keep the
# daemon from other sandboxes.
_MAX_UNDELAYED_PACKETS = 64
_PACKET_DELAY_S = 1e-4
_MAX_BACKLOG_S = 600
"""For how long the bytes that come before an awaited sync count as a sign of life."""

Sink = Callable[[Buffer], Awaitable[None]]


class PortClosed(Exception):
    """The connection to the guest's port has gone, as it does when QEMU exits."""


class BadPacket(Exception):
    """The guest has sent something that ends its VM, by its own fault."""


class ActionFailed(Exception):
    """An action of a plan has failed in the guest."""

    def __init__(self, action: Action, errno: int) -> None:
        super().__init__(f"`{plan.describe(action)[:200]}` failed: {os.strerror(errno)}")
        self.action = action
        self.errno = errno


@dataclass
class PendingPlan:
    """A plan that has been sent to the guest, and whose answer can be awaited."""

    actions: list[Action]
    sink: Sink | None
    done: trio.Event = field(default_factory=trio.Event)
    error: Exception | None = None

    async def wait(self) -> None:
        await self.done.wait()
        if self.error:
            raise self.error


def _packet(kind: int, payload: Buffer) -> tuple[Buffer, ...]:
    return _HEADER.pack(kind, lib.GUEST_VERSION, len(payload)), payload, _END


class GuestChannel:
    """Carries plans to a guest, and the stream between the daemon and the guest's aether.

    It outlasts each QEMU, and is attached to the next. To an `Aether` it looks like a `Stream`.
    It starts corked.
    """

    def __init__(self, nursery: trio.Nursery, on_broken: Callable[[str], None]) -> None:
        self.received_count = 0
        """Counts what has come from the guest. The watchdog takes a rise for a sign of life."""
        self.is_synced = trio.Event()
        self._nursery = nursery
        self._on_broken = on_broken
        self._stream: Stream | None = None
        self._corked: list[Buffer] | None = []
        self._pending = deque[PendingPlan]()
        self._arrivals, self._arrived = trio.open_memory_channel[Buffer](16)

    def attach(self, connected: socket.socket, nonce: bytes | None) -> None:
        """Use a connection to a QEMU's port. With a nonce, skip all until the guest echoes that."""
        sockets.widen(connected)
        self._stream = Stream(connected, self._nursery)
        self.is_synced = trio.Event()
        self._nursery.start_soon(self._keep_reading, self._stream, nonce)

    def sync(self, nonce: bytes) -> None:
        """Ask the guest to echo a nonce, after enough zeros to fill a packet that was cut short."""
        self._send(bytes(1 << 16), bytes(_HEADER.size + 1), *_packet(lib.PACKET_SYNC, nonce))

    def detach(self) -> None:
        """Close the connection to the current QEMU, and fail the plans that have no answer yet."""
        stream, self._stream = self._stream, None
        if stream:
            stream.close()
        self.is_synced.set()
        while self._pending:
            self._finish(PortClosed("the guest's port has closed"))

    def close(self) -> None:
        self.detach()
        self._corked = None
        self._arrivals.close()

    def cork(self) -> None:
        """Keep back what is sent to the guest's aether, until `uncork`. Plans still go out."""
        self._corked = self._corked or []

    def uncork(self) -> None:
        """Send what has been kept back, and keep back no more."""
        self._send(*self._corked or ())
        self._corked = None

    def _send(self, *pieces: Buffer) -> None:
        if self._stream and pieces:
            self._stream.send(b"".join(pieces))

    def send(self, *pieces: Buffer) -> None:
        """Send bytes to the guest's aether."""
        data = memoryview(b"".join(pieces))
        packets: list[Buffer] = []
        for at in range(0, len(data), lib.PACKET_MAX_PAYLOAD):
            packets += _packet(lib.PACKET_DATA, data[at : at + lib.PACKET_MAX_PAYLOAD])
        if self._corked is None:
            self._send(*packets)
        else:
            self._corked += packets

    async def drain(self) -> None:
        if self._stream:
            await self._stream.drain()

    async def receive(self) -> Buffer:
        """Return the next bytes from the guest's aether, or none once the channel is closed."""
        with contextlib.suppress(trio.EndOfChannel):
            return await self._arrived.receive()
        return b""

    def start(self, actions: list[Action], sink: Sink | None = None) -> PendingPlan:
        """Send the guest a plan. `sink` takes the plan's output, and may raise BadPacket."""
        if not self._stream:
            raise PortClosed("the guest's port has closed")
        self._send(*_packet(lib.PACKET_PLAN, plan.encode(actions)))
        pending = PendingPlan(actions, sink)
        self._pending.append(pending)
        return pending

    def _finish(self, error: Exception | None) -> None:
        pending = self._pending.popleft()
        pending.error = error
        pending.done.set()

    async def _handle_packet(self, kind: int, payload: Buffer) -> None:
        pending = self._pending[0] if self._pending else None
        if kind == lib.PACKET_DATA and payload:
            await self._arrivals.send(payload)
        elif kind == lib.PACKET_OUTPUT and payload and pending and pending.sink:
            await pending.sink(payload)
        elif kind == lib.PACKET_ANSWER and pending and len(payload) == _ANSWER.size:
            done, errno = _ANSWER.unpack(payload)
            action = pending.actions[min(done, len(pending.actions) - 1)]
            self._finish(ActionFailed(action, errno & 0xFFF) if errno else None)
        elif kind == lib.PACKET_GONE:
            status = int.from_bytes(payload[:4], "little", signed=True)
            raise BadPacket(f"its aether ended, with the wait status {status}")
        else:
            raise BadPacket("it sent a bad packet")

    async def _read(self, stream: Stream, nonce: bytes | None) -> None:
        data = b""
        if nonce is not None:
            echo = bytes(_HEADER.pack(lib.PACKET_SYNC, 0, len(nonce))[2:] + nonce + _END)
            deadline = trio.current_time() + _MAX_BACKLOG_S
            while echo not in data:
                if not (more := await stream.receive()):
                    return
                if trio.current_time() < deadline:
                    self.received_count += 1
                data = data[-len(echo) :] + more
            data = data.partition(echo)[2]
        self.is_synced.set()
        while True:
            at = 0
            before = self.received_count
            while len(data) - at >= _HEADER.size:
                kind, _, size = _HEADER.unpack_from(data, at)
                end = at + _HEADER.size + size + len(_END)
                if end > len(data):
                    break
                self.received_count += 1
                await self._handle_packet(kind, memoryview(data)[at + _HEADER.size : end - 1])
                at = end
            if self.received_count - before > _MAX_UNDELAYED_PACKETS:
                await trio.sleep((self.received_count - before) * _PACKET_DELAY_S)
            if not (more := await stream.receive()):
                return
            data = data[at:] + more

    async def _keep_reading(self, stream: Stream, nonce: bytes | None) -> None:
        try:
            with contextlib.suppress(trio.ClosedResourceError):
                await self._read(stream, nonce)
        except BadPacket as error:
            self._on_broken(str(error))
        if self._stream is stream:
            self.detach()
