"""Sends a coordinator one request that a certificate authorises, in place of a token."""

import contextlib
import os
import socket
import ssl
from collections.abc import Iterator
from typing import Any, NamedTuple

from libdsec import sockets, tls, wire
from libdsec.errors import error_from_wire

_ANSWER_TIMEOUT_S = 60


class Connection(NamedTuple):
    """A blocking connection to a coordinator, which is good for one request."""

    connected: socket.socket
    cipher: tls.Cipher

    def ask(self, operation: str, arguments: dict[str, Any]) -> Any:
        """Return the reply. Raise the coordinator's error, or OSError if the connection fails."""
        hello = wire.encode(wire.HELLO, 0, {"versions": [wire.VERSION]})
        request = wire.encode(wire.REQUEST, 1, (operation, os.urandom(16), arguments))
        self.connected.sendall(self.cipher.seal([hello, request]))
        reader = wire.FrameReader()
        while data := self.connected.recv(1 << 16):
            for kind, _, body in reader.feed(self.cipher.open(data)):
                if kind == wire.REPLY:
                    return body
                if kind == wire.ERROR:
                    raise error_from_wire(body)
        raise ConnectionError("it hung up")


@contextlib.contextmanager
def connect(address: str, tls_context: ssl.SSLContext) -> Iterator[Connection]:
    """Yield a connection to the coordinator at that address, or raise OSError."""
    connected, cipher = tls.dial(sockets.place_of(address), tls_context)
    with connected:
        if cipher.peer()[0] != tls.COORDINATOR:
            raise ConnectionError("its certificate is not a coordinator's")
        connected.settimeout(_ANSWER_TIMEOUT_S)
        yield Connection(connected, cipher)
