"""Reaches a service on a sandbox's loopback, by TCP or by HTTP."""

import urllib.parse
from collections.abc import Iterable, Mapping
from typing import Any, Self, TypedDict

from libdsec import wire
from libdsec._inputs import Content, to_bytes, to_content, to_json, to_list
from libdsec._requester import Hold, Requester, attach_input
from libdsec._target import Target
from libdsec.errors import InvalidArgument, NotFound
from libdsec.protocol import operations
from libdsec.results import HttpResponse
from libdsec.streams import OutputStream, Pieces

DEFAULT_RESPONSE_BYTES = 256 << 20


class PortConnection:
    """A TCP connection. It ends with its client. Iterating gives what the server sends."""

    def __init__(self, target: Target, hold: Hold) -> None:
        self._target = target
        self._hold: Hold | None = hold
        self._received = OutputStream(target, wire.STDOUT)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._target.outlasts(*exception) and (hold := self._hold):
            self._hold = None
            await hold.end()
        await self.close()

    def __aiter__(self) -> Pieces[bytes]:
        return Pieces(self.read)

    async def read(self, max_bytes: int = 1 << 20, *, timeout: float | None = None) -> bytes:
        """Wait for at least one byte, or return b"" at the end. A timeout raises TimeoutError."""
        try:
            return await self._received.read(max_bytes, timeout=timeout)
        except NotFound:
            if self._hold is None:
                return b""
            raise

    async def write(self, data: Content) -> None:
        await self._target.write(data)

    async def write_eof(self) -> None:
        """End the sending half of the connection."""
        await self._target.call(operations.WRITE, close=True)

    async def close(self) -> None:
        hold, self._hold = self._hold, None
        if hold is not None:
            try:
                if self._target.requester.transport.is_open:
                    await self._target.close()
            finally:
                await hold.end()


async def connect(requester: Requester, sandbox_id: str, port: int) -> PortConnection:
    hold, connection_id = await requester.hold(operations.CONNECT, {"id": sandbox_id, "port": port})
    return PortConnection(Target(requester, sandbox_id, connection_id.decode()), hold)


class HttpOptions(TypedDict, total=False):
    """The keyword arguments of `Sandbox.http`."""

    headers: Mapping[str, str] | Iterable[tuple[str, str]] | None
    body: Content | None
    json: Any
    """This is sent as the body, with its Content-Type."""
    timeout: float | None
    """Seconds for the whole exchange: 60 by default, and no limit if None."""
    max_bytes: int | None
    """The limit on the response's body, 256 MiB by default."""


async def http(
    requester: Requester, sandbox_id: str, method: str, port: int, path: str, options: HttpOptions
) -> HttpResponse:
    if unknown := options.keys() - HttpOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    given = options.get("headers") or ()
    pairs = [*given.items()] if isinstance(given, Mapping) else to_list("headers", given, "pairs")
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise InvalidArgument("headers must be a map, or a list of pairs of a name and a value")
    headers = [(to_bytes("a header", name), to_bytes("a header", value)) for name, value in pairs]
    body = to_content("body", options.get("body") or b"")
    if options.get("json") is not None:
        if body:
            raise InvalidArgument("give body or json, not both")
        try:
            body = to_json(options["json"]).encode()
        except (TypeError, ValueError) as error:
            raise InvalidArgument(f"cannot send json: {error}") from None
        if all(name.lower() != b"content-type" for name, _ in headers):
            headers.append((b"Content-Type", b"application/json"))
    target = urllib.parse.quote(to_bytes("path", path), safe="!$%&'()*+,/:;=?@[]~")
    max_bytes = options.get("max_bytes")
    arguments = {
        "id": sandbox_id,
        "port": port,
        "method": to_bytes("method", method),
        "path": (target if target.startswith("/") else f"/{target}").encode(),
        "headers": headers,
        "size": len(body),
        "timeout": options.get("timeout", 60),
        "max_bytes": DEFAULT_RESPONSE_BYTES if max_bytes is None else max_bytes,
    }
    source = attach_input(arguments, body)
    reply, content = await requester.collect(operations.HTTP, arguments, source=source)
    raw = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in reply["headers"]]
    merged: dict[str, list[str]] = {}
    for name, value in raw:
        merged.setdefault(name.lower(), []).append(value)
    joined = {name: ", ".join(values) for name, values in merged.items()}
    return HttpResponse(reply["status"], joined, raw, content)
