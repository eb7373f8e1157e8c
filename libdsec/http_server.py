"""The server's side of an HTTP/1.1 connection, on top of h11.

The package services, `/run_code`, the rollout workers' model calls and the Docker API all use it.
Their bytes travel in different ways and under different timeouts, so each gives its own `receive`
and `send`. Malformed input raises `h11.RemoteProtocolError`.
"""

import http
from collections.abc import Awaitable, Callable, Iterable
from typing import cast

import h11

Headers = Iterable[tuple[str, str]]


class HttpError(Exception):
    """A handler raises this to have its request answered with an error status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.message = message


def reason_phrase(status: int) -> str:
    try:
        return http.HTTPStatus(status).phrase
    except ValueError:
        return "Unknown"


class HttpConnection:
    """Reads one client's requests.

    `receive` returns the next bytes, which are empty at the end. `received` are those that were
    read before the connection was handed over.
    """

    def __init__(
        self, receive: Callable[[], Awaitable[bytes | bytearray]], received: bytes = b""
    ) -> None:
        self.parser = h11.Connection(h11.SERVER)
        self.request: h11.Request | None = None
        """The current request, once its head has been read."""
        self._receive = receive
        if received:
            self.parser.receive_data(received)

    async def _next_event(self) -> object:
        while (event := self.parser.next_event()) is h11.NEED_DATA:
            self.parser.receive_data(bytes(await self._receive()))
        return event

    async def read_head(self) -> h11.Request | None:
        """Return the head of the next request, or None if the client has closed its side."""
        event = await self._next_event()
        self.request = event if isinstance(event, h11.Request) else None
        return self.request

    async def read_piece(self) -> bytes | None:
        """Return the next piece of the request's body, or None once all of it has been read."""
        if self.parser.their_state is not h11.SEND_BODY:
            return None
        event = await self._next_event()
        return event.data if isinstance(event, h11.Data) else None

    async def read_body(self) -> bytes:
        """Return the rest of the body. Check its Content-Length first, since this sets no limit."""
        pieces = []
        while (piece := await self.read_piece()) is not None:
            pieces.append(piece)
        return b"".join(pieces)

    async def discard_body(self) -> None:
        while await self.read_piece() is not None:
            pass

    def keep_alive(self) -> bool:
        """Get ready for another request, or return False if the connection must be closed."""
        if self.parser.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            return False
        self.parser.start_next_cycle()
        self.request = None
        return True


class HttpResponse:
    """Writes the response to a connection's current request, whole or in pieces."""

    def __init__(
        self, connection: HttpConnection, send: Callable[[bytes], Awaitable[None]]
    ) -> None:
        self._connection = connection
        self._parser = connection.parser
        self._send = send

    async def _send_event(self, event: h11.Event) -> None:
        if data := self._parser.send(event):
            await self._send(data)

    @property
    def has_begun(self) -> bool:
        """Whether the status has been sent."""
        return self._parser.our_state not in (h11.IDLE, h11.SEND_RESPONSE)

    async def invite_body(self) -> None:
        """Send `100 Continue`, if the client waits for that before it sends its body."""
        if self._parser.they_are_waiting_for_100_continue:
            await self._send_event(h11.InformationalResponse(status_code=100, headers=[]))

    async def begin(self, status: int, headers: Headers) -> None:
        encoded = [(name.encode(), value.encode("latin-1", "replace")) for name, value in headers]
        await self._send_event(
            h11.Response(status_code=status, headers=encoded, reason=reason_phrase(status))
        )

    async def write(self, data: bytes) -> None:
        """Send a piece of the body, unless the request is a HEAD."""
        request = self._connection.request
        if request is None or request.method != b"HEAD":
            await self._send_event(h11.Data(data))

    async def write_in_place(
        self, data: memoryview, send: Callable[[memoryview], Awaitable[None]]
    ) -> None:
        """Have `send` send a piece of the body of a GET's response, without copying it."""
        for part in self._parser.send_with_data_passthrough(h11.Data(cast(bytes, data))) or ():
            await send(memoryview(part))

    async def end(self) -> None:
        await self._send_event(h11.EndOfMessage())

    async def send_whole(self, status: int, headers: Headers, body: bytes) -> None:
        await self.begin(status, [*headers, ("Content-Length", str(len(body)))])
        await self.write(body)
        await self.end()
