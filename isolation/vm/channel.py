"""The daemon's end of a guest's port, as `guest/packets.h` defines it. It outlasts its QEMU."""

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

_HEADER, _ANSWER = struct.Struct("<BBH"), struct.Struct("<II")
_END = bytes([lib.PACKET_END])
_MOST_FREE_PACKETS, _PACKET_S = 64, 1e-4
"""A guest that sends many small packets at once waits for them, and other sandboxes do not."""
_LONGEST_BACKLOG_S = 600

Sink = Callable[[Buffer], Awaitable[None]]


class PortClosed(Exception):
    pass


class BadPacket(Exception):
    pass


class ActionFailed(Exception):
    def __init__(self, step: Action, errno: int) -> None:
        super().__init__(f"`{plan.describe(step)[:200]}` failed: {os.strerror(errno)}")
        self.step, self.errno = step, errno


@dataclass
class Pending:
    steps: list[Action]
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
    """To an `Aether` it is a stream. What that sends is held back from `hold` until `let_go`."""

    def __init__(self, nursery: trio.Nursery, on_broken: Callable[[str], None]) -> None:
        self.heard = 0
        """How many packets have come."""
        self.is_synced = trio.Event()
        self._nursery, self._on_broken = nursery, on_broken
        self._stream: Stream | None = None
        self._held: list[Buffer] | None = []
        self._pending = deque[Pending]()
        self._arrivals, self._arrived = trio.open_memory_channel[Buffer](16)

    def attach(self, connected: socket.socket, nonce: bytes | None) -> None:
        """Given a nonce, what comes before the guest's `sync` with it is passed over."""
        sockets.widen(connected)
        self._stream, self.is_synced = Stream(connected, self._nursery), trio.Event()
        self._nursery.start_soon(self._keep_reading, self._stream, nonce)

    def sync(self, nonce: bytes) -> None:
        self._send(bytes(1 << 16), bytes(_HEADER.size + 1), *_packet(lib.PACKET_SYNC, nonce))

    def detach(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            stream.close()
        self.is_synced.set()
        while self._pending:
            self._finish(PortClosed("the guest's port has closed"))

    def close(self) -> None:
        self.detach()
        self._held = None
        self._arrivals.close()

    def hold(self) -> None:
        self._held = self._held or []

    def let_go(self) -> None:
        held, self._held = self._held or (), None
        self._send(*held)

    def _send(self, *pieces: Buffer) -> None:
        if self._stream and pieces:
            self._stream.send(b"".join(pieces))

    def send(self, *pieces: Buffer) -> None:
        data, most = memoryview(b"".join(pieces)), lib.PACKET_MAX_PAYLOAD
        packets = (
            _packet(lib.PACKET_DATA, data[at : at + most]) for at in range(0, len(data), most)
        )
        parts = [part for packet in packets for part in packet]
        self._send(*parts) if self._held is None else self._held.extend(parts)

    async def drain(self) -> None:
        if self._stream:
            await self._stream.drain()

    async def receive(self) -> Buffer:
        with contextlib.suppress(trio.EndOfChannel):
            return await self._arrived.receive()
        return b""

    def start(self, steps: list[Action], sink: Sink | None = None) -> Pending:
        """`sink` takes the plan's output, and may raise BadPacket."""
        if not self._stream:
            raise PortClosed("the guest's port has closed")
        self._send(*_packet(lib.PACKET_PLAN, plan.encode(steps)))
        self._pending.append(pending := Pending(steps, sink))
        return pending

    def _finish(self, error: Exception | None) -> None:
        pending = self._pending.popleft()
        pending.error = error
        pending.done.set()

    async def _take(self, kind: int, payload: Buffer) -> None:
        pending = self._pending[0] if self._pending else None
        if kind == lib.PACKET_DATA and payload:
            await self._arrivals.send(payload)
        elif kind == lib.PACKET_OUTPUT and payload and pending and pending.sink:
            await pending.sink(payload)
        elif kind == lib.PACKET_ANSWER and pending and len(payload) == _ANSWER.size:
            done, errno = _ANSWER.unpack(payload)
            step = pending.steps[min(done, len(pending.steps) - 1)]
            self._finish(ActionFailed(step, errno & 0xFFF) if errno else None)
        elif kind == lib.PACKET_GONE:
            status = int.from_bytes(payload[:4], "little", signed=True)
            raise BadPacket(f"its aether ended, with the wait status {status}")
        else:
            raise BadPacket("it sent a bad packet")

    async def _read(self, stream: Stream, nonce: bytes | None) -> None:
        data = b""
        if nonce is not None:
            echo = bytes(_HEADER.pack(lib.PACKET_SYNC, 0, len(nonce))[2:] + nonce + _END)
            give_up = trio.current_time() + _LONGEST_BACKLOG_S
            while echo not in data:
                if not (more := await stream.receive()):
                    return
                self.heard += trio.current_time() < give_up
                data = data[-len(echo) :] + more
            data = data.partition(echo)[2]
        self.is_synced.set()
        while True:
            at, before = 0, self.heard
            while len(data) - at >= _HEADER.size:
                kind, _, size = _HEADER.unpack_from(data, at)
                if (end := at + _HEADER.size + size + 1) > len(data):
                    break
                self.heard += 1
                await self._take(kind, memoryview(data)[at + _HEADER.size : end - 1])
                at = end
            if self.heard - before > _MOST_FREE_PACKETS:
                await trio.sleep((self.heard - before) * _PACKET_S)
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
