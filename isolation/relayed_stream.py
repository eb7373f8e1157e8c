"""A connection that aether relays, with the interface of a `Stream`."""

import contextlib

from trio.lowlevel import ParkingLot

from dsec.isolation.aether import Op
from dsec.isolation.aether_frames import MAX_CHUNK
from libdsec.errors import DSecError
from libdsec.wire import Buffer


class RelayedStream:
    """Sends and receives bytes through an operation's input and first output.

    A task has to run `keep_writing` for as long as the stream is used.
    """

    def __init__(self, op: Op) -> None:
        self._op = op
        self._unsent = bytearray()
        self._queued = self._flushed = self._received = 0
        self._is_open = True
        self._changed = ParkingLot()

    def send(self, *pieces: Buffer) -> None:
        for piece in pieces:
            self._queued += len(piece)
            if self._is_open:
                self._unsent += piece
        self._changed.unpark_all()

    @property
    def backlog(self) -> int:
        return len(self._unsent)

    async def drain(self) -> None:
        while len(self._unsent) > MAX_CHUNK:
            await self._changed.park()

    async def flush(self) -> bool:
        """Wait until all that was sent so far has been taken, and return whether it was."""
        goal = self._queued
        while self._is_open and self._flushed < goal:
            await self._changed.park()
        return self._flushed >= goal

    async def receive(self) -> Buffer:
        with contextlib.suppress(DSecError):  # the sandbox has ended
            data = (await self._op.read(0, self._received, MAX_CHUNK)).content
            self._received += len(data)
            return data
        return b""

    def close(self) -> None:
        self._is_open = False
        self._unsent.clear()
        self._changed.unpark_all()

    async def keep_writing(self) -> None:
        """Pass what is sent on to aether, until either side closes."""
        with contextlib.closing(self), contextlib.suppress(DSecError):
            while self._is_open:
                if not (piece := bytes(self._unsent[:MAX_CHUNK])):
                    await self._changed.park()
                elif await self._op.write(self._flushed, [piece], last=False):
                    del self._unsent[: len(piece)]
                    self._flushed += len(piece)
                    self._changed.unpark_all()
                else:
                    return
