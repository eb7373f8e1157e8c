"""Reads a connection's preamble, its first bytes, to find the host name that it asks for.

That is the server name in a TLS ClientHello, or the Host header of an HTTP request.
"""

import re
from dataclasses import dataclass

import h11
import trio

_MAX_BYTES = 64 << 10
_HANDSHAKE = 22  # the type of a TLS record
_CLIENT_HELLO = 1  # the type of a handshake message
_SERVER_NAME = 0  # the type of an extension
_LIKE_HTTP = re.compile(rb"(GET|HEAD|POST|PUT|DELETE|OPTIONS|PATCH) [/*]")
_START_OF_HTTP = re.compile(rb"[A-Z-]{1,32}(\Z| [^\n]*(\Z|HTTP/1\.[01]\r?\n))")


class Malformed(Exception):
    """The preamble is not valid TLS or HTTP, or it is ambiguous about the host."""


@dataclass
class Preamble:
    """The first bytes that a client has sent, and what has been parsed from them."""

    data: bytes
    """All that has been read."""
    name: str | None = None
    request: h11.Request | None = None
    parser: h11.Connection | None = None
    """The parser that read `request`. It holds what came after the request's head."""


class _Fields:
    """A cursor over a TLS message."""

    def __init__(self, data: bytes) -> None:
        self.rest = memoryview(data)

    def take(self, size: int) -> bytes:
        if len(self.rest) < size:
            raise Malformed
        taken, self.rest = self.rest[:size], self.rest[size:]
        return bytes(taken)

    def vector(self, length_bytes: int) -> "_Fields":
        """Take a field that begins with its own length, which is `length_bytes` long."""
        return _Fields(self.take(int.from_bytes(self.take(length_bytes))))


def _plain(name: bytes) -> str:
    return name.decode("ascii", "backslashreplace").lower().removesuffix(".")


def server_name(hello: bytes) -> str | None:
    """Return the server name in a ClientHello, or None if it has none.

    Raise Malformed if it has several, since servers differ on which of them counts.
    """
    fields = _Fields(hello)
    if fields.take(1)[0] != _CLIENT_HELLO:
        raise Malformed
    fields = fields.vector(3)
    fields.take(34)  # the version, and the random bytes
    for length_bytes in (1, 2, 1):  # the session, the ciphers and the compressions
        fields.vector(length_bytes)
    extensions = fields.vector(2) if fields.rest else fields
    names = []
    while extensions.rest:
        kind = int.from_bytes(extensions.take(2))
        body = extensions.vector(2)
        if kind != _SERVER_NAME:
            continue
        listed = body.vector(2)
        while listed.rest:
            listed.take(1)
            names.append(_plain(bytes(listed.vector(2).rest)))
    if len(names) > 1:
        raise Malformed
    return names[0] if names else None


async def _more(connection: trio.socket.SocketType, preamble: Preamble) -> bytes:
    """Receive more of the preamble, and return the new bytes."""
    if len(preamble.data) > _MAX_BYTES or not (data := await connection.recv(_MAX_BYTES)):
        raise Malformed
    preamble.data += data
    return data


async def _read_hello(connection: trio.socket.SocketType, preamble: Preamble) -> None:
    """Read a ClientHello, which may be spread over several TLS records."""
    hello = b""
    at = 0
    while len(hello) < 4 + int.from_bytes(hello[1:4]):
        end = at + 5 + int.from_bytes(preamble.data[at + 3 : at + 5])
        if len(preamble.data) < end:
            await _more(connection, preamble)
        elif preamble.data[at] != _HANDSHAKE:
            raise Malformed
        else:
            hello += preamble.data[at + 5 : end]
            at = end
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
    preamble.request = request
    if host := dict(request.headers).get(b"host"):
        preamble.name = _plain(re.sub(rb":[0-9]*\Z", b"", host)) or None


async def read(connection: trio.socket.SocketType, *, is_strict: bool) -> Preamble:
    """Read a connection's preamble. With `is_strict`, raise Malformed unless it is TLS or HTTP."""
    preamble = Preamble(await connection.recv(_MAX_BYTES))
    if preamble.data[:1] == bytes([_HANDSHAKE]) and (
        is_strict or preamble.data[1:2] in (b"", b"\3")
    ):
        await _read_hello(connection, preamble)
    elif preamble.data and (is_strict or _LIKE_HTTP.match(preamble.data)):
        await _read_request(connection, preamble)
    return preamble
