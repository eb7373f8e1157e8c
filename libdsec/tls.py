"""TLS over a socket that its owner reads and writes, for the SDK, coordinators and nodes."""

import contextlib
import socket
import ssl
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import anyio

from libdsec import sockets
from libdsec.errors import InvalidArgument
from libdsec.wire import Buffer

COORDINATOR, NODE, OPERATOR = "coordinator", "node", "operator"
"""A certificate's role, which is its organisational unit."""
JOIN_SECRET = "join secret"
"""The role of a certificate that is good only for getting a node's certificate."""
TIMEOUT_S = 5
_RECORD = 16 << 10


def context(
    ca_file: str | Path | None, identity: Path | None = None, *, is_server: bool = False
) -> ssl.SSLContext:
    """Return the TLS settings for a client or a server.

    `identity` holds a certificate and its key. With no `ca_file`, it trusts as the host does.
    """
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    made.minimum_version = ssl.TLSVersion.TLSv1_3
    if is_server:
        made.verify_mode = ssl.CERT_OPTIONAL
        made.num_tickets = 0
    try:
        if ca_file:
            made.load_verify_locations(ca_file)
        else:
            made.load_default_certs()
        if identity:
            made.load_cert_chain(identity)
    except OSError as error:
        files = " and ".join(map(str, filter(None, (ca_file, identity))))
        raise InvalidArgument(f"cannot load the certificates in {files}: {error}") from None
    return made


def tune(connected: socket.socket) -> None:
    """Set a TCP socket's options. A peer whose machine has gone is noticed in about 10 s."""
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 4), ("TCP_KEEPINTVL", 2), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, name):
            connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 12_000)


class Cipher:
    """One end of a TLS session. A server's has no `host`. Its methods raise OSError."""

    def __init__(self, settings: ssl.SSLContext, host: str | None) -> None:
        self._in, self._out = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = settings.wrap_bio(self._in, self._out, host is None, host)

    def _shake(self, connected: socket.socket, *, reads: bool) -> bool:
        if reads:
            if not (data := connected.recv(_RECORD)):
                raise ConnectionResetError("it hung up during the TLS handshake")
            self._in.write(data)
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        finally:
            connected.sendall(self._out.read())  # a new socket has room for it
        return True

    def shake_hands(self, connected: socket.socket) -> None:
        """Do the handshake on a blocking socket."""
        is_done = self._shake(connected, reads=False)
        while not is_done:
            is_done = self._shake(connected, reads=True)

    async def await_handshake(self, connected: socket.socket) -> None:
        """Do the handshake in an event loop. Afterwards, `open(b"")` gives what came with it."""
        connected.setblocking(False)
        is_done = self._shake(connected, reads=False)
        with anyio.fail_after(TIMEOUT_S):
            while not is_done:
                await anyio.wait_readable(connected)
                with contextlib.suppress(BlockingIOError):
                    is_done = self._shake(connected, reads=True)

    def _peer_subject(self) -> dict[str, str]:
        certificate: Any = self._tls.getpeercert() or {}
        return dict(pair for part in certificate.get("subject", ()) for pair in part)

    def peer(self) -> tuple[str | None, str | None]:
        """Return the role and the name in the peer's certificate, which has been verified."""
        subject = self._peer_subject()
        return subject.get("organizationalUnitName"), subject.get("commonName")

    def peer_certificate(self) -> bytes | None:
        """Return the peer's certificate as DER, if it has shown one."""
        return self._tls.getpeercert(binary_form=True)

    def peer_name_and_serial(self) -> tuple[str | None, int]:
        """Return what a revocation knows the peer's certificate by.

        The certificates of the first release have the serial 0.
        """
        subject = self._peer_subject()
        return subject.get("commonName"), int(subject.get("serialNumber", 0))

    def seal(self, pieces: Iterable[Buffer]) -> bytes:
        if data := b"".join(pieces):
            self._tls.write(data)
        return self._out.read()

    def open(self, data: Buffer) -> bytes:
        """Take in encrypted data, and return the plain text that is whole by now, if any."""
        self._in.write(data)
        pieces = []
        try:
            while self._in.pending and (piece := self._tls.read(_RECORD)):
                pieces.append(piece)
        except ssl.SSLWantReadError:
            pass
        return b"".join(pieces)


class SealingOutbox(sockets.Outbox):
    """An outbox that encrypts what is added to it."""

    __slots__ = ("_cipher",)

    def __init__(self, cipher: Cipher) -> None:
        super().__init__()
        self._cipher = cipher

    def add(self, *pieces: Buffer) -> None:
        super().add(self._cipher.seal(pieces))


class OpeningReceiver(sockets.Receiver):
    """A receiver that decrypts what it reads."""

    __slots__ = ("_cipher",)

    def __init__(self, cipher: Cipher) -> None:
        super().__init__()
        self._cipher = cipher

    def receive(self, connected: socket.socket, flags: int = 0) -> Buffer:
        if not (data := super().receive(connected, flags)):
            return b""
        if not (plain := self._cipher.open(data)):
            raise BlockingIOError
        return plain


def dial(place: tuple[str, int], settings: ssl.SSLContext) -> tuple[socket.socket, Cipher]:
    """Connect and do the handshake. This blocks, for a few times TIMEOUT_S at most."""
    connected = socket.create_connection(place, TIMEOUT_S)
    try:
        tune(connected)
        cipher = Cipher(settings, place[0])
        cipher.shake_hands(connected)
    except BaseException:
        connected.close()
        raise
    return connected, cipher


def listen(place: tuple[str, int]) -> socket.socket:
    family = socket.AF_INET6 if ":" in place[0] else socket.AF_INET
    try:
        listener = socket.create_server(
            place, family=family, backlog=4096, dualstack_ipv6=place[0] == "::"
        )
    except OSError as error:
        raise InvalidArgument(f"cannot listen on {sockets.address_of(place)}: {error}") from None
    listener.setblocking(False)
    return listener
