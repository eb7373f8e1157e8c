"""Socket handling that the SDK and the node share."""

import contextlib
import ipaddress
import os
import re
import socket
import sys
from collections import deque
from collections.abc import Iterator

from libdsec.errors import InvalidArgument
from libdsec.wire import CHUNK_BYTES, Buffer

_FORCED_SNDBUF = 32 if sys.platform == "linux" else socket.SO_SNDBUF


def widen(connected: socket.socket) -> None:
    """Enlarge a socket's send buffer to take a whole frame at once, as far as the host allows."""
    try:
        connected.setsockopt(socket.SOL_SOCKET, _FORCED_SNDBUF, CHUNK_BYTES)
    except OSError:
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, CHUNK_BYTES)


_SMALL = 120 << 10  # below the size at which malloc turns to mmap
_spares: deque[bytearray] = deque(maxlen=8)


def _spare_buffer() -> memoryview:
    """Return a used buffer if possible. Fresh memory costs more in page faults than a fill."""
    try:
        buffer = _spares.popleft()
        buffer.append(0)  # refused while anything still has a view of it
        buffer.pop()
    except (IndexError, BufferError):
        buffer = bytearray(CHUNK_BYTES + 4096)
    view = memoryview(buffer)
    _spares.append(buffer)
    return view


class Receiver:
    """Reads from a socket in small pieces, and in large ones during a transfer."""

    __slots__ = ("_busy",)

    def __init__(self) -> None:
        self._busy = False

    def receive(self, connected: socket.socket, flags: int = 0) -> Buffer:
        data: Buffer
        if self._busy:
            buffer = _spare_buffer()
            data = buffer[: connected.recv_into(buffer, 0, flags)]
        else:
            data = connected.recv(_SMALL, flags)
        self._busy = len(data) >= _SMALL // 2
        # A view keeps its whole buffer, so one that fills little of it is not worth having.
        return data if len(data) >= CHUNK_BYTES // 4 else bytes(data)


class Outbox:
    """What is still to be sent on a socket. Pieces are held as they are, and not copied."""

    __slots__ = ("_pieces", "size")

    def __init__(self) -> None:
        self._pieces: list[Buffer] = []
        self.size = 0

    def add(self, *pieces: Buffer) -> None:
        for piece in pieces:
            self._pieces.append(piece)
            self.size += len(piece)

    def clear(self) -> None:
        self._pieces.clear()
        self.size = 0

    def send(self, connected: socket.socket) -> int:
        """Send as much as the socket takes at once, and return how much that was."""
        pieces = self._pieces
        left = sent = connected.sendmsg(pieces[:512])
        self.size -= sent
        if not self.size:
            pieces.clear()
            return sent
        whole = 0
        while whole < len(pieces) and len(pieces[whole]) <= left:
            left -= len(pieces[whole])
            whole += 1
        del pieces[:whole]
        if left:
            pieces[0] = memoryview(pieces[0])[left:]
        return sent


@contextlib.contextmanager
def short_socket_path(path: str) -> Iterator[str]:
    """Provide a name for `path` that fits in a socket address, which holds only about 100 bytes."""
    if len(os.fsencode(path)) < 100 or not hasattr(os, "O_PATH"):
        yield path
        return
    directory = os.open(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{directory}/{os.path.basename(path)}"
    finally:
        os.close(directory)


def place_of(address: str, default_port: int | None = None) -> tuple[str, int]:
    """Return the host and the port of HOST:PORT, in which an IPv6 address is in brackets."""
    found = re.fullmatch(
        r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]{1,253}))(?::(\d{1,5}))?", address, re.ASCII
    )
    port = found and int(found[3] or default_port or 0)
    if not found or not port or port > 65535:
        raise InvalidArgument(f"{address[:300]!r} is not HOST:PORT")
    return found[1] or found[2], port


def address_of(place: tuple[str, int]) -> str:
    return ("[{}]:{}" if ":" in place[0] else "{}:{}").format(*place)


def is_loopback(host: str) -> bool:
    """Whether a listener on this host name or address is out of other machines' reach."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
