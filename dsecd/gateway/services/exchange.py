"""One request of a sandbox's to a service, and its response."""

import socket

import trio

from dsec.dsecd.gateway import pumps
from dsec.dsecd.gateway.sandboxes import SandboxState
from dsec.dsecd.gateway.shared import SERVICE_DOMAIN
from dsec.dsecd.gateway.waits import WatchedWait
from dsec.isolation.network.rules import ServiceRule, package_name
from libdsec.http_server import HttpConnection, HttpError, HttpResponse

_TIMEOUT_S = 120
_TCP_ESTABLISHED = 1


def has_hung_up(stream: trio.SocketStream) -> bool:
    """Say whether the sandbox has closed the connection, even if some of its data is unread."""
    try:
        return (
            stream.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] != _TCP_ESTABLISHED
        )
    except OSError:
        return True


class Exchange:
    """A request whose head `connection` has read, the rule that it falls under, and its response.

    `wait` accounts for the time in which the sandbox waits for the upstream. If the connection
    has TLS, `stream` is the decrypted side of `socket_stream`, and otherwise the same.
    """

    def __init__(
        self,
        *,
        sandbox: SandboxState,
        service: str,
        rule: ServiceRule,
        connection: HttpConnection,
        socket_stream: trio.SocketStream,
        stream: trio.abc.Stream,
        wait: WatchedWait,
    ) -> None:
        assert connection.request
        self.sandbox = sandbox
        self.service = service
        self.rule = rule
        self.request = connection.request
        self.response = HttpResponse(connection, self._send)
        self.wait = wait
        self._socket_stream = socket_stream
        self._stream = stream

    @property
    def path(self) -> str:
        return self.request.target.decode().partition("?")[0]

    @property
    def origin(self) -> str:
        """The start of the URLs by which the sandbox reaches this service on this connection."""
        if self._stream is self._socket_stream:
            return f"http://{self.service}{SERVICE_DOMAIN}"
        return f"https://{self.header('host')}"

    @property
    def has_hung_up(self) -> bool:
        return has_hung_up(self._socket_stream)

    def header(self, name: str) -> str | None:
        value = dict(self.request.headers).get(name.encode())
        return None if value is None else value.decode("latin-1")

    def withhold(self, subject: str) -> HttpError:
        """Record that a package or a file was withheld, and return the error to answer with."""
        self.sandbox.events.note("withheld_package", f"{self.service}:{subject}")
        return HttpError(404, "not found")

    def check_name(self, name: str) -> None:
        """Raise HttpError if the rule withholds the package of this name."""
        if package_name(name) in self.rule.withhold:
            raise self.withhold(name)

    def offers(self, released_at: float | None) -> bool:
        """Say whether the rule lets the sandbox see a release of that date."""
        limit = self.rule.released_before
        return limit is None or (released_at is not None and released_at < limit)

    async def _send(self, data: bytes | memoryview) -> None:
        self.wait.is_answered = not self.has_hung_up
        with self.wait.paused():
            if self._stream is self._socket_stream and len(data) > pumps.BULK_BYTES:
                await pumps.send_all(self._socket_stream.socket, memoryview(data))
                return
            for start in range(0, len(data), pumps.BULK_BYTES):  # TLS makes a copy of each piece
                await self._stream.send_all(data[start : start + pumps.BULK_BYTES])

    async def write_in_place(self, data: memoryview) -> None:
        await self.response.write_in_place(data, self._send)

    async def respond(self, status: int, content_type: str, body: bytes) -> None:
        """Send a whole response, and forbid caching it, since a later rule may withhold more."""
        headers = [("Content-Type", content_type), ("Cache-Control", "no-store")]
        with trio.fail_after(_TIMEOUT_S):  # the body is held until it has been read
            await self.response.send_whole(status, headers, body)
