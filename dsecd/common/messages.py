"""Between the daemon and the layer server. Each request has a connection of its own.

Frames are the client protocol's. What a request opens stays open until its connection ends.
"""

from collections import deque
from typing import Any

import trio

from libdsec import wire

VERSION = 2


class Channel:
    def __init__(self, stream: trio.SocketStream) -> None:
        self.stream = stream
        self._reader = wire.FrameReader()
        self._received: deque[tuple[int, int, Any]] = deque()
        self._sending = trio.Lock()

    async def send(self, kind: int, body: object) -> None:
        async with self._sending:
            await self.stream.send_all(wire.encode(kind, 0, body))

    async def receive(self) -> tuple[int, Any]:
        """Raises BrokenResourceError at the connection's end."""
        while not self._received:
            if not (data := await self.stream.receive_some()):
                raise trio.BrokenResourceError
            self._received += self._reader.feed(bytes(data))
        kind, _, body = self._received.popleft()
        return kind, body
