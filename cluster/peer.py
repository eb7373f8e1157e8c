"""A TLS connection whose frames are passed on as they are. Many go out in one write."""

import re
import socket
import struct
from collections.abc import Callable
from typing import Any

import msgpack
import trio

from libdsec import sockets, tls, wire
from libdsec.wire import Buffer, ProtocolError

_HEAD = struct.Struct(">IBBBI")
_LENGTH = struct.Struct(">I")
_NUMBER_BYTES = {0xCC: 1, 0xCD: 2, 0xCE: 4}
_INPUT = re.compile(rb"\x92\x00(?:\xc4(.)|\xc5(..)|\xc6(....))", re.DOTALL)
_HIGH_WATER = 8 << 20
_GATHERING_S, _LAZY_S = 0.002, 0.02

Taker = Callable[[int, int, memoryview], None]
"""Gets a frame's kind, its call's number, and its body, which is still packed."""


def unpack(body: Buffer) -> Any:
    """As deep as in a frame, so that a node can take whatever passes."""
    return wire.decode(b"\x93\x00\x00" + body)[2]


def check_input(body: memoryview) -> None:
    """That a DATA frame is well formed, by its head alone."""
    head = _INPUT.match(body)
    if not head or int.from_bytes(head[head.lastindex or 0]) != len(body) - head.end():
        raise ProtocolError("a DATA frame is malformed")


class Writes:
    """Flushes all peers: at once while little goes on, and every few milliseconds in a burst."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self.nursery = nursery
        self.dirty: list[Peer] = []
        self.is_in_a_burst: Callable[[], bool] = lambda: False
        self.before_flush: Callable[[], None] = lambda: None
        self._lazy: set[Callable[[], None]] = set()
        self._is_gathering = False

    def flush(self) -> None:
        if self.is_in_a_burst():
            if not self._is_gathering:
                self._is_gathering = True
                self.nursery.start_soon(self._gather)
        else:
            self._flush_now()

    def _flush_now(self) -> None:
        self.before_flush()
        while self.dirty:
            self.dirty.pop().flush()

    async def _gather(self) -> None:
        await trio.sleep(_GATHERING_S)
        self._is_gathering = False
        self._flush_now()

    def in_a_while(self, send: Callable[[], None]) -> None:
        """For what can wait, in case it can go with something else."""
        if not self._lazy:
            self.nursery.start_soon(self._send_lazily)
        self._lazy.add(send)

    async def _send_lazily(self) -> None:
        await trio.sleep(_LAZY_S)
        senders, self._lazy = self._lazy, set()
        for send in senders:
            send()
        self.flush()


class Peer:
    def __init__(self, connected: socket.socket, cipher: tls.Cipher, writes: Writes) -> None:
        self.is_open = True
        self.heard_at = trio.current_time()
        self.most_frame_bytes = wire.MAX_FRAME_BYTES
        self._socket, self._cipher, self._writes = connected, cipher, writes
        self._plain: list[Buffer] = []
        self._sealed, self._receiver = sockets.Outbox(), tls.OpeningReceiver(cipher)
        self._drained = trio.lowlevel.ParkingLot()
        self._held, self._needed = bytearray(), 0

    def pass_on(self, kind: int, number: int, body: Buffer) -> None:
        if not self._plain:
            self._writes.dirty.append(self)
        self._plain += (_HEAD.pack(len(body) + 7, 0x93, kind, 0xCE, number), body)

    def send(self, kind: int, number: int, body: object) -> None:
        self.pass_on(kind, number, msgpack.packb(body, buf_size=256))

    @property
    def backlog(self) -> int:
        return self._sealed.size

    def flush(self) -> None:
        plain, self._plain = self._plain, []
        if self.is_open and plain:
            is_waiting = self._sealed.size
            self._sealed.add(self._cipher.seal(plain))
            if not is_waiting and self._write():
                self._writes.nursery.start_soon(self._keep_writing)

    def _write(self) -> int:
        try:
            self._sealed.send(self._socket)
        except BlockingIOError:
            pass
        except OSError:  # reading finds that out
            self._sealed.clear()
        return self._sealed.size

    async def _keep_writing(self) -> None:
        try:
            while self._sealed.size:
                await trio.lowlevel.wait_writable(self._socket)
                self._write()
                self._drained.unpark_all()
        except trio.ClosedResourceError:
            pass

    async def drain(self) -> None:
        while self._sealed.size > _HIGH_WATER:
            await self._drained.park()

    def close(self, *, at_once: bool = False) -> None:
        """With `at_once`, nothing that is still on its way is sent again."""
        if self.is_open:
            self.flush()
            self.is_open = False
            if at_once:
                self._socket.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
            trio.lowlevel.notify_closing(self._socket)
            self._socket.close()
            self._sealed.clear()
            self._drained.unpark_all()

    def _split(self, data: Buffer, take: Taker) -> None:
        if self._held:
            self._held += data
            if len(self._held) < self._needed:
                return
            data, self._held = bytes(self._held), bytearray()
        view, at, size = memoryview(data), 0, len(data)
        self._needed = 0
        while size - at >= _LENGTH.size and self.is_open:
            (length,) = _LENGTH.unpack_from(data, at)
            if length > self.most_frame_bytes:
                raise ProtocolError(f"a frame of {length} bytes passes the limit")
            if (end := at + _LENGTH.size + length) > size:
                self._needed = end - at
                break
            number = view[at + 6] if length > 3 else 0xFF
            width = 0 if number < 0x80 else _NUMBER_BYTES.get(number, length)
            if length < 4 + width or view[at + 4] != 0x93:
                raise ProtocolError("a frame is not [kind, call, body]")
            if width:
                number = int.from_bytes(view[at + 7 : at + 7 + width])
            take(view[at + 5], number, view[at + 7 + width : end])
            at = end
        self._held += view[at:]

    def read_early(self, take: Taker) -> None:
        """What came with the handshake."""
        self._split(self._cipher.open(b""), take)
        self._writes.flush()

    async def read(self, take: Taker) -> bool:
        """Once. False if the peer has hung up. It raises OSError and ProtocolError."""
        if not self.is_open:
            return False
        try:
            await trio.lowlevel.wait_readable(self._socket)
            self.heard_at = trio.current_time()
            data = self._receiver.receive(self._socket)
        except BlockingIOError:
            return True
        except (trio.ClosedResourceError, ConnectionResetError):
            return False
        try:
            self._split(data, take)
        finally:
            self._writes.flush()
        return bool(data) and self.is_open
