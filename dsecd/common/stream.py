"""A socket whose writes never wait, so that frames from many tasks go out whole and in order."""

import socket
from typing import Protocol

import trio
from trio.lowlevel import ParkingLot, notify_closing, wait_readable, wait_writable

from libdsec import sockets
from libdsec.wire import Buffer

_HIGH_WATER = 1 << 20


class ByteStream(Protocol):
    """The interface of a connection that carries frames. `Stream` documents its methods."""

    def send(self, *pieces: Buffer) -> None: ...
    async def drain(self) -> None: ...
    @property
    def backlog(self) -> int: ...
    async def flush(self) -> bool: ...
    async def receive(self) -> Buffer: ...
    def close(self) -> None: ...


class Stream:
    """A connected socket with a queue of unsent bytes, which a task in `nursery` writes out."""

    __slots__ = ("_drained", "_flushed", "_nursery", "_queued", "_receiver", "_unsent", "socket")

    def __init__(
        self,
        connected: socket.socket,
        nursery: trio.Nursery,
        outbox: sockets.Outbox | None = None,
        receiver: sockets.Receiver | None = None,
    ) -> None:
        connected.setblocking(False)
        self.socket = connected
        self._nursery = nursery
        self._receiver = receiver or sockets.Receiver()
        self._unsent = outbox or sockets.Outbox()
        self._queued = self._flushed = 0
        self._drained = ParkingLot()

    def send(self, *pieces: Buffer) -> None:
        """Queue bytes for the peer, and write at once as many as the kernel takes.

        If the peer has gone, they are dropped, and `receive` reports the end.
        """
        before = self._unsent.size
        self._unsent.add(*pieces)
        self._queued += self._unsent.size - before
        if not before:
            self._write()
            if self._unsent.size:
                if self.socket.family == socket.AF_UNIX:
                    sockets.widen(self.socket)
                self._nursery.start_soon(self._keep_writing)

    async def drain(self) -> None:
        """Wait while much is unsent. Call this before sending anything large."""
        while self._unsent.size > _HIGH_WATER:
            await self._drained.park()

    @property
    def backlog(self) -> int:
        """The number of bytes that are queued and not yet written."""
        return self._unsent.size

    async def flush(self) -> bool:
        """Wait until the kernel has all that was sent so far. Return False if the peer has gone."""
        goal = self._queued
        while self._unsent.size and self._flushed < goal:
            await self._drained.park()
        return self._flushed >= goal

    async def receive(self) -> Buffer:
        """Return the next bytes from the peer, or no bytes once the connection has ended."""
        while self.socket.fileno() >= 0:
            try:
                await wait_readable(self.socket)
                return self._receiver.receive(self.socket)
            except BlockingIOError:
                continue
            except (OSError, trio.ClosedResourceError):
                break
        return b""

    def close(self) -> None:
        if self.socket.fileno() >= 0:
            notify_closing(self.socket)
            self.socket.close()
        self._unsent.clear()
        self._drained.unpark_all()

    def _write(self) -> None:
        try:
            self._flushed += self._unsent.send(self.socket)
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()

    async def _keep_writing(self) -> None:
        while self._unsent.size:
            try:
                await wait_writable(self.socket)
            except trio.ClosedResourceError:
                return
            self._write()
            self._drained.unpark_all()
