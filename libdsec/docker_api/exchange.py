"""One client's connection, and each request on it with its response."""

import contextlib
import json
import os
import select
import socket
import sys
import tempfile
import urllib.parse
from collections.abc import AsyncIterator, Generator
from contextlib import AbstractAsyncContextManager
from typing import IO, Any

import anyio
import h11
from anyio import to_thread

from libdsec.docker_api.tasks import in_background
from libdsec.http_server import Headers, HttpConnection, HttpError, HttpResponse
from libdsec.local_sockets import Caller

API_VERSION = "1.45"
MAX_JSON_BYTES = 4 << 20
MAX_ARCHIVE_BYTES = 16 << 30
JSON = "application/json"

_RECEIVED_BYTES = 120 << 10
_LOOK_INTERVAL_S = 0.5
_HEAD_ALONE_S = 0.05
_COMMON_HEADERS = [("Api-Version", API_VERSION), ("Ostype", "linux"), ("Server", "DSec")]


class ClientGone(Exception):
    """The client has closed its connection."""


def content_type_of(*, is_framed: bool) -> str:
    """Return the type of a process's output."""
    return f"application/vnd.docker.{'multiplexed' if is_framed else 'raw'}-stream"


class Peer:
    """The socket to one client."""

    def __init__(self, connection: socket.socket, caller: Caller) -> None:
        connection.setblocking(False)
        self._socket = connection
        self.caller = caller
        self._waiting_for_room = anyio.CancelScope()
        self._spool: IO[bytes] | None = None

    async def receive(self) -> bytes:
        """Return the next bytes, which are empty once the client has stopped sending."""
        while True:
            await anyio.wait_readable(self._socket)
            try:
                return self._socket.recv(_RECEIVED_BYTES)
            except BlockingIOError:
                continue
            except OSError:
                raise ClientGone from None

    async def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest and not self._spool:
            try:
                rest = rest[self._socket.send(rest) :]
            except BlockingIOError:
                with anyio.CancelScope() as self._waiting_for_room:
                    await anyio.wait_writable(self._socket)
            except OSError:
                raise ClientGone from None
        if rest and self._spool:
            await to_thread.run_sync(self._spool.write, rest)

    def start_spooling(self) -> None:
        """Put the rest of the response in a file, so that no send waits for the client."""
        self._spool = self._spool or tempfile.TemporaryFile(prefix="dsec-docker-")  # noqa: SIM115
        self._waiting_for_room.cancel()

    async def send_spooled(self) -> None:
        spool, self._spool = self._spool, None
        if spool:
            with spool:
                spool.seek(0)
                while piece := await to_thread.run_sync(spool.read, _RECEIVED_BYTES):
                    await self.send(piece)

    async def send_alone(self, head: bytes) -> None:
        """Send a response's head in such a way that the client reads nothing else with it.

        docker-py reads a head through a buffer, and what follows from the bare socket. So it loses
        whatever has come into that buffer. On Linux, a read never goes past bytes that came with a
        descriptor, and the kernel closes a descriptor that the reader has not asked for.
        """
        if sys.platform != "linux":
            await self.send(head)
            await anyio.sleep(_HEAD_ALONE_S)
            return
        with open(os.devnull, "rb", buffering=0) as barrier:
            try:
                # The client has read all earlier responses, so the socket has room for this one.
                socket.send_fds(self._socket, [head], [barrier.fileno()])
            except OSError:
                raise ClientGone from None

    def shut(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    async def raise_when_gone(self) -> None:
        """Watch for the connection's end. A client that has only stopped sending is still there."""
        watch = select.poll()
        watch.register(self._socket, select.POLLHUP)
        while not watch.poll(0):
            await anyio.sleep(_LOOK_INTERVAL_S)
        raise ClientGone


class Exchange:
    """One request, and the means to answer it."""

    def __init__(self, peer: Peer, connection: HttpConnection, request: h11.Request) -> None:
        self.peer = peer
        self.method = request.method.decode()
        path, _, query = request.target.decode("latin-1").partition("?")
        self.path = urllib.parse.unquote(path)
        self._query = urllib.parse.parse_qs(query, errors="surrogateescape")
        headers = dict(request.headers)
        self._wants_upgrade = b"upgrade" in headers
        self.is_from_docker_py = headers.get(b"user-agent", b"").startswith(b"docker-sdk-python")
        self._connection = connection
        self._unsent: list[bytes] = []
        self._response = HttpResponse(connection, self._hold)
        self.is_taken_over = False

    # The request.

    def text(self, name: str, default: str = "") -> str:
        """Return a parameter of the query."""
        return self._query.get(name, [default])[0]

    def texts(self, name: str) -> list[str]:
        return self._query.get(name, [])

    def flag(self, name: str, *, default: bool = False) -> bool:
        if name not in self._query:
            return default
        return self.text(name).lower() not in ("0", "no", "false", "none")

    def number(self, name: str) -> float | None:
        try:
            value = float(self.text(name)) if name in self._query else None
        except ValueError:
            value = float("nan")
        if value is not None and not abs(value) < 2**63:
            raise HttpError(400, f"{name} must be a number, not {self.text(name)[:64]!r}")
        return value

    def map(self, name: str) -> dict[str, Any]:
        """Return a parameter that holds a JSON object."""
        return _json_object(name, self.text(name))

    def filters(self, *served: str) -> dict[str, list[str]]:
        """Return the values of each filter. Clients give those as a list, or as a map's keys."""
        filters = self.map("filters")
        for name, values in filters.items():
            if name not in served:
                raise HttpError(501, f"DSec does not serve the filter {name[:64]!r} here")
            if not isinstance(values, list | dict) or not all(isinstance(x, str) for x in values):
                raise HttpError(400, f"the filter {name} must be a list of texts")
        return {name: list(values) for name, values in filters.items() if values}

    async def _pieces_of_body(self, most_bytes: int) -> AsyncIterator[bytes]:
        await self._response.invite_body()
        await self._flush()
        while (piece := await self._connection.read_piece()) is not None:
            if (most_bytes := most_bytes - len(piece)) < 0:
                raise HttpError(413, "the request's body is too large")
            yield piece

    async def json(self) -> dict[str, Any]:
        """Return the body, which is a JSON object or empty."""
        pieces = [each async for each in self._pieces_of_body(MAX_JSON_BYTES)]
        return _json_object("the request's body", b"".join(pieces))

    @contextlib.asynccontextmanager
    async def body_in_file(self) -> AsyncIterator[IO[bytes]]:
        """Put the body in a temporary file, which has a name for as long as the block lasts."""
        with tempfile.NamedTemporaryFile(prefix="dsec-docker-") as file:
            async for piece in self._pieces_of_body(MAX_ARCHIVE_BYTES):
                await to_thread.run_sync(file.write, piece)
            file.seek(0)
            yield file

    def while_connected(self) -> AbstractAsyncContextManager[None]:
        """Cancel a block, and raise ClientGone, if the client goes meanwhile."""
        return in_background(self.peer.raise_when_gone)

    # The response.

    async def _hold(self, data: bytes) -> None:
        self._unsent.append(data)

    async def _flush(self) -> None:
        data, self._unsent = b"".join(self._unsent), []
        await self.peer.send(data)

    @property
    def has_begun(self) -> bool:
        """Whether the status has been sent."""
        return self.is_taken_over or self._response.has_begun

    async def reply(self, status: int, document: object = None, headers: Headers = ()) -> None:
        """Send a whole response. Its body is JSON, unless `document` is bytes or None."""
        # A client may read no response until it has sent all of its request.
        if not self._connection.parser.they_are_waiting_for_100_continue:
            await self._connection.discard_body()
        headers = [*_COMMON_HEADERS, *headers]
        if document is None or isinstance(document, bytes):
            await self._response.send_whole(status, headers, document or b"")
        else:
            body = json.dumps(document).encode() + b"\n"
            await self._response.send_whole(status, [*headers, ("Content-Type", JSON)], body)
        await self._flush()

    async def begin(self, content_type: str, headers: Headers = ()) -> None:
        """Begin a response that comes in pieces."""
        await self._connection.discard_body()
        await self._response.begin(
            200, [*_COMMON_HEADERS, ("Content-Type", content_type), *headers]
        )
        await self._flush()

    async def write(self, data: bytes) -> None:
        if data:
            await self._response.write(data)
            await self._flush()

    async def write_json(self, document: object) -> None:
        await self.write(json.dumps(document).encode() + b"\n")

    async def write_all(self, pieces: Generator[bytes, None, None]) -> None:
        """Send all that a blocking generator yields."""
        with contextlib.closing(pieces):
            while piece := await to_thread.run_sync(next, pieces, b""):
                await self.write(piece)

    async def end(self) -> None:
        await self._response.end()
        await self._flush()

    async def take_over(self, *, is_framed: bool) -> bytes:
        """Turn the connection into a bare stream, and return what the client has sent ahead."""
        await self._connection.discard_body()
        self.is_taken_over = True
        head = "HTTP/1.1 200 OK\r\n"
        if self._wants_upgrade:
            head = "HTTP/1.1 101 UPGRADED\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n"
        head += f"Content-Type: {content_type_of(is_framed=is_framed)}\r\n\r\n"
        await self.peer.send_alone(head.encode())
        return self._connection.parser.trailing_data[0]


def _json_object(name: str, text: str | bytes) -> dict[str, Any]:
    try:
        document = json.loads(text) if text.strip() else None
    except (ValueError, RecursionError) as error:
        raise HttpError(400, f"{name} is not JSON: {error}") from None
    if not isinstance(document, dict | None):
        raise HttpError(400, f"{name} must be a JSON object")
    return document or {}
