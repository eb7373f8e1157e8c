"""The messages between the daemon and a service.

Each request has a connection of its own, on the service's Unix socket, and the frames are those of
the client protocol. The daemon sends one REQUEST, `(operation, arguments)`. The service sends any
number of EVENTs, and one REPLY or ERROR. What a request opens stays open until its connection ends.

The request `pipeline` is the exception, for requests that are quick and frequent. After its REPLY,
the connection takes any number of REQUESTs, and answers each in turn.


Services outlive upgrades, so a daemon must understand those of earlier releases.
"""

from collections import deque
from collections.abc import Iterable
from typing import Any

import trio

from libdsec import wire


class Channel:
    """Either end of one request's connection."""

    def __init__(self, stream: trio.SocketStream) -> None:
        self.stream = stream
        self._reader = wire.FrameReader()
        self._received: deque[tuple[int, int, Any]] = deque()
        self._sending = trio.Lock()

    async def send(self, kind: int, body: object) -> None:
        async with self._sending:
            await self.stream.send_all(wire.encode(kind, 0, body))

    async def send_all(self, messages: Iterable[tuple[int, object]]) -> None:
        """Send several frames in one write. No other task may be sending."""
        await self.stream.send_all(b"".join(wire.encode(kind, 0, body) for kind, body in messages))

    async def receive_all(self) -> list[tuple[int, Any]]:
        """Wait for a frame, and return it with all the others that have come."""
        first = await self.receive()
        rest = [(kind, body) for kind, _, body in self._received]
        self._received.clear()
        return [first, *rest]

    async def receive(self) -> tuple[int, Any]:
        """Return the next frame's kind and body, or raise BrokenResourceError at the end."""
        while not self._received:
            if not (data := await self.stream.receive_some()):
                raise trio.BrokenResourceError
            self._received += self._reader.feed(bytes(data))
        kind, _, body = self._received.popleft()
        return kind, body

    def close(self) -> None:
        self.stream.socket.close()
