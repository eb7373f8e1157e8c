"""Reads the start of a connection, for the name that it asks for: TLS's server name, or Host."""

import re
from dataclasses import dataclass

import h11
import trio

_MAX_BYTES = 64 << 10
_HANDSHAKE, _CLIENT_HELLO, _SERVER_NAME = 22, 1, 0
_LIKE_HTTP = re.compile(rb"(GET|HEAD|POST|PUT|DELETE|OPTIONS|PATCH) [/*]")
_START_OF_HTTP = re.compile(rb"[A-Z-]{1,32}(\Z| [^\n]*(\Z|HTTP/1\.[01]\r?\n))")


class Malformed(Exception):
    pass


@dataclass
class Preamble:
    data: bytes
    """All that has been read."""
    name: str | None = None
    request: h11.Request | None = None
    parser: h11.Connection | None = None
    """It has what came after the request's head."""


class _Fields:
    def __init__(self, data: bytes) -> None:
        self.rest = memoryview(data)

    def take(self, size: int) -> bytes:
        if len(self.rest) < size:
            raise Malformed
        taken, self.rest = self.rest[:size], self.rest[size:]
        return bytes(taken)

    def vector(self, length_bytes: int) -> "_Fields":
        return _Fields(self.take(int.from_bytes(self.take(length_bytes))))


def _plain(name: bytes) -> str:
    return name.decode("ascii", "backslashreplace").lower().removesuffix(".")


def server_name(hello: bytes) -> str | None:
    """Servers differ on which of several counts, so that is refused."""
    fields = _Fields(hello)
    if fields.take(1)[0] != _CLIENT_HELLO:
        raise Malformed
    fields = fields.vector(3)
    fields.take(34)  # the version, and the random bytes
    for length_bytes in (1, 2, 1):  # the session, the ciphers and the compressions
        fields.vector(length_bytes)
    extensions, names = fields.vector(2) if fields.rest else fields, []
    while extensions.rest:
        kind, body = int.from_bytes(extensions.take(2)), extensions.vector(2)
        listed = body.vector(2) if kind == _SERVER_NAME else _Fields(b"")
        while listed.rest:
            listed.take(1)
            names.append(_plain(bytes(listed.vector(2).rest)))
    if len(names) > 1:
        raise Malformed
    return names[0] if names else None


async def _more(connection: trio.socket.SocketType, preamble: Preamble) -> bytes:
    if len(preamble.data) > _MAX_BYTES or not (data := await connection.recv(_MAX_BYTES)):
        raise Malformed
    preamble.data += data
    return data


async def _read_hello(connection: trio.socket.SocketType, preamble: Preamble) -> None:
    hello, at = b"", 0
    while len(hello) < 4 + int.from_bytes(hello[1:4]):
        end = at + 5 + int.from_bytes(preamble.data[at + 3 : at + 5])
        if len(preamble.data) < end:
            await _more(connection, preamble)
        elif preamble.data[at] != _HANDSHAKE:
            raise Malformed
        else:
            hello, at = hello + preamble.data[at + 5 : end], end
    preamble.name = server_name(hello)


async def _read_request(connection: trio.socket.SocketType, preamble: Preamble) -> None:
    parser = preamble.parser = h11.Connection(h11.SERVER, _MAX_BYTES)
    parser.receive_data(preamble.data)
    try:
        while not isinstance(request := parser.next_event(), h11.Request):
            if not _START_OF_HTTP.match(
                preamble.data
            ):  # such as SSH, which now waits for an answer
                raise Malformed
            parser.receive_data(await _more(connection, preamble))
    except h11.RemoteProtocolError:
        raise Malformed from None
    # A whole URL as the target would override Host, and CONNECT would go on elsewhere.
    is_own = request.target.startswith(b"/") or request.target == b"*"
    if not is_own or request.method == b"CONNECT" or request.http_version not in (b"1.0", b"1.1"):
        raise Malformed
    host = dict(request.headers).get(b"host")
    preamble.request, preamble.name = (
        request,
        (host and _plain(re.sub(rb":[0-9]*\Z", b"", host))) or None,
    )


async def read(connection: trio.socket.SocketType, *, is_strict: bool) -> Preamble:
    """If `is_strict`, what is not TLS has to be HTTP."""
    preamble = Preamble(await connection.recv(_MAX_BYTES))
    if preamble.data[:1] == bytes([_HANDSHAKE]) and (
        is_strict or preamble.data[1:2] in (b"", b"\3")
    ):
        await _read_hello(connection, preamble)
    elif preamble.data and (is_strict or _LIKE_HTTP.match(preamble.data)):
        await _read_request(connection, preamble)
    return preamble
