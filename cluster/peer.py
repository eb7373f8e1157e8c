"""TLS connections whose frames are relayed without being decoded, many in one write.

A frame is a 32-bit length, followed by the msgpack array `[kind, call number, body]`. This module
reads and writes the array's first two items by hand, so that the body can stay packed.
"""

import re
import socket
import struct
from collections.abc import Callable
from typing import Any

import msgpack
import trio

from libdsec import sockets, tls, wire
from libdsec.wire import Buffer, ProtocolError

_LENGTH = struct.Struct(">I")
_HEADER = struct.Struct(">IBBBI")
"""The length, msgpack's tag for an array of three, the kind, its tag for a uint32, the number."""
_ARRAY_OF_THREE = 0x93
_UINT32 = 0xCE
_UINT_WIDTHS = {0xCC: 1, 0xCD: 2, _UINT32: 4}
"""How many bytes follow each of msgpack's tags for an unsigned integer."""
_DATA_HEADER = re.compile(rb"\x92\x00(?:\xc4(.)|\xc5(..)|\xc6(....))", re.DOTALL)
"""The start of `[0, bytes]`. The one group that matches is the length of the bytes."""
_HIGH_WATER_BYTES = 8 << 20
_BURST_DELAY_S = 0.002
_DEFERRED_DELAY_S = 0.02

OnFrame = Callable[[int, int, memoryview], None]
"""Gets a frame's kind, its call's number, and its body, which is still packed."""


def unpack(body: Buffer) -> Any:
    """Decode a body as a part of a frame, so that what passes here passes a node's limits too."""
    return wire.decode(b"\x93\x00\x00" + body)[2]


def check_data_frame(body: memoryview) -> None:
    """Raise ProtocolError unless this is the body of a DATA frame of input. No data is copied."""
    header = _DATA_HEADER.match(body)
    if not header or int.from_bytes(header[header.lastindex or 0]) != len(body) - header.end():
        raise ProtocolError("a DATA frame is malformed")


class WriteBatcher:
    """Decides when the frames that a worker's peers have queued are written.

    Whoever has queued frames calls `flush` before it waits. That writes them at once while little
    goes on, and every few milliseconds during a burst of creates.
    """

    def __init__(self, nursery: trio.Nursery) -> None:
        self.nursery = nursery
        self.dirty: list[Peer] = []
        """The peers that have frames queued."""
        self.is_in_a_burst: Callable[[], bool] = lambda: False
        self.before_flush: Callable[[], None] = lambda: None
        self._deferred: set[Callable[[], None]] = set()
        self._is_flush_scheduled = False

    def flush(self) -> None:
        if not self.is_in_a_burst():
            self._flush_now()
        elif not self._is_flush_scheduled:
            self._is_flush_scheduled = True
            self.nursery.start_soon(self._flush_after_a_delay)

    def _flush_now(self) -> None:
        self.before_flush()
        while self.dirty:
            self.dirty.pop().flush()

    async def _flush_after_a_delay(self) -> None:
        await trio.sleep(_BURST_DELAY_S)
        self._is_flush_scheduled = False
        self._flush_now()

    def defer(self, send: Callable[[], None]) -> None:
        """Call `send` a little later, for frames that may by then have gone with another write."""
        if not self._deferred:
            self.nursery.start_soon(self._send_deferred)
        self._deferred.add(send)

    async def _send_deferred(self) -> None:
        await trio.sleep(_DEFERRED_DELAY_S)
        senders = self._deferred
        self._deferred = set()
        for send in senders:
            send()
        self.flush()


class Peer:
    """One TLS connection, to a client or to a node.

    Sending never waits: frames are queued until the `WriteBatcher` flushes them. A sender that
    must not outrun the other end awaits `drain`.
    """

    def __init__(self, connected: socket.socket, cipher: tls.Cipher, writes: WriteBatcher) -> None:
        self.is_open = True
        self.last_read_at = trio.current_time()
        self.max_frame_bytes = wire.MAX_FRAME_BYTES
        self._socket = connected
        self._cipher = cipher
        self._writes = writes
        self._plaintext: list[Buffer] = []
        self._ciphertext = sockets.Outbox()
        self._waiting_to_drain = trio.lowlevel.ParkingLot()
        self._receiver = tls.OpeningReceiver(cipher)
        self._partial_frame = bytearray()
        self._partial_frame_size = 0
        """The size that the partial frame will have, or 0 if its length has not come yet."""

    def pass_on(self, kind: int, number: int, body: Buffer) -> None:
        """Queue a frame whose body is packed already."""
        if not self._plaintext:
            self._writes.dirty.append(self)
        # The length counts the seven bytes of the header that follow it.
        header = _HEADER.pack(len(body) + 7, _ARRAY_OF_THREE, kind, _UINT32, number)
        self._plaintext += (header, body)

    def send(self, kind: int, number: int, body: object) -> None:
        """Pack a body, and queue its frame."""
        self.pass_on(kind, number, msgpack.packb(body, buf_size=256))

    @property
    def backlog(self) -> int:
        """How many bytes have been flushed that the socket has not yet taken."""
        return self._ciphertext.size

    def flush(self) -> None:
        """Encrypt the queued frames and write them. A task writes what the socket does not take."""
        plaintext = self._plaintext
        self._plaintext = []
        if self.is_open and plaintext:
            has_writer_task = self._ciphertext.size > 0
            self._ciphertext.add(self._cipher.seal(plaintext))
            if not has_writer_task:
                self._write()
                if self._ciphertext.size:
                    self._writes.nursery.start_soon(self._write_backlog)

    def _write(self) -> None:
        try:
            self._ciphertext.send(self._socket)
        except BlockingIOError:
            pass
        except OSError:  # The connection is broken, which the reader will find out.
            self._ciphertext.clear()

    async def _write_backlog(self) -> None:
        try:
            while self._ciphertext.size:
                await trio.lowlevel.wait_writable(self._socket)
                self._write()
                self._waiting_to_drain.unpark_all()
        except trio.ClosedResourceError:
            pass

    async def drain(self) -> None:
        """Wait until the backlog is below the high-water mark."""
        while self._ciphertext.size > _HIGH_WATER_BYTES:
            await self._waiting_to_drain.park()

    def close(self, *, reset: bool = False) -> None:
        """Flush and close. With `reset`, the kernel drops whatever it has yet to deliver."""
        if self.is_open:
            self.flush()
            self.is_open = False
            if reset:
                no_linger = struct.pack("ii", 1, 0)
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
            trio.lowlevel.notify_closing(self._socket)
            self._socket.close()
            self._ciphertext.clear()
            self._waiting_to_drain.unpark_all()

    def _split_frames(self, data: Buffer, on_frame: OnFrame) -> None:
        """Call `on_frame` for each frame that the data completes, and keep the rest."""
        if self._partial_frame:
            self._partial_frame += data
            if len(self._partial_frame) < self._partial_frame_size:
                return
            data = bytes(self._partial_frame)
            self._partial_frame = bytearray()
        self._partial_frame_size = 0
        view = memoryview(data)
        size = len(data)
        start = 0
        while size - start >= _LENGTH.size and self.is_open:
            (length,) = _LENGTH.unpack_from(data, start)
            if length > self.max_frame_bytes:
                raise ProtocolError(f"a frame of {length} bytes passes the limit")
            end = start + _LENGTH.size + length
            if end > size:
                self._partial_frame_size = end - start
                break
            # Byte 4 is the array's tag, and byte 5 the kind. Byte 6 is the call number if that is
            # below 128, and otherwise a tag that gives its width. Any other tag fails the check.
            number = view[start + 6] if length > 3 else 0xFF
            width = 0 if number < 0x80 else _UINT_WIDTHS.get(number, length)
            if length < 4 + width or view[start + 4] != _ARRAY_OF_THREE:
                raise ProtocolError("a frame is not [kind, call, body]")
            if width:
                number = int.from_bytes(view[start + 7 : start + 7 + width])
            on_frame(view[start + 5], number, view[start + 7 + width : end])
            start = end
        self._partial_frame += view[start:]

    def read_buffered(self, on_frame: OnFrame) -> None:
        """Handle the frames that arrived together with the end of the TLS handshake."""
        self._split_frames(self._cipher.open(b""), on_frame)
        self._writes.flush()

    async def read(self, on_frame: OnFrame) -> bool:
        """Read once, and handle the frames. Return False if the connection has ended.

        This may raise OSError or ProtocolError.
        """
        if not self.is_open:
            return False
        try:
            await trio.lowlevel.wait_readable(self._socket)
            self.last_read_at = trio.current_time()
            data = self._receiver.receive(self._socket)
        except BlockingIOError:
            return True
        except (trio.ClosedResourceError, ConnectionResetError):
            return False
        try:
            self._split_frames(data, on_frame)
        finally:
            self._writes.flush()
        return bool(data) and self.is_open
