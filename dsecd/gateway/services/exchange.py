"""One request of a sandbox's to a service, and its response."""

import http
import socket
from collections.abc import Iterable
from dataclasses import dataclass

import h11
import trio

from dsec.dsecd.gateway.tenants import Tenant
from dsec.dsecd.gateway.waits import WatchedWait
from dsec.isolation.network.rules import ServiceRule, package_name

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


class Refused(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


@dataclass
class Exchange:
    tenant: Tenant
    service: str
    rule: ServiceRule
    request: h11.Request
    parser: h11.Connection
    stream: trio.SocketStream
    wait: WatchedWait

    @property
    def path(self) -> str:
        return self.request.target.decode().partition("?")[0]

    def header(self, name: str) -> str | None:
        value = dict(self.request.headers).get(name.encode())
        return None if value is None else value.decode("latin-1")

    def withhold(self, subject: str) -> Refused:
        self.tenant.events.note("withheld_package", f"{self.service}:{subject}")
        return Refused(404, "not found")

    def check_name(self, name: str) -> None:
        if package_name(name) in self.rule.withhold:
            raise self.withhold(name)

    def offers(self, released_at: float | None) -> bool:
        limit = self.rule.released_before
        return limit is None or (released_at is not None and released_at < limit)

    async def _send(self, event: h11.Event) -> None:
        if data := self.parser.send(event):
            self.wait.is_answered = not has_hung_up(self.stream)
            with self.wait.paused():
                await self.stream.send_all(data)

    async def begin(self, status: int, headers: Iterable[tuple[str, str]]) -> None:
        reason = next((each.phrase for each in http.HTTPStatus if each == status), "Unknown")
        encoded = [(name.encode(), value.encode("latin-1", "replace")) for name, value in headers]
        await self._send(h11.Response(status_code=status, headers=encoded, reason=reason))

    async def write(self, data: bytes) -> None:
        if self.request.method != b"HEAD":
            await self._send(h11.Data(data))

    async def end(self) -> None:
        await self._send(h11.EndOfMessage())

    async def respond(self, status: int, content_type: str, body: bytes) -> None:
        """A client's cache would go on offering what a later rule withholds."""
        headers = {"Content-Type": content_type, "Content-Length": str(len(body))}
        with trio.fail_after(_TIMEOUT_S):  # the body is held until it has been read
            await self.begin(status, [*headers.items(), ("Cache-Control", "no-store")])
            await self.write(body)
            await self.end()
