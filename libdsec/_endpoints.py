"""Turns an address into a connected socket, to a node or to one of a cluster's coordinators."""

import abc
import os
import socket
from typing import NamedTuple

from libdsec import sockets, wire
from libdsec._inputs import local_path
from libdsec.errors import InvalidArgument, Unauthorized, Unavailable

GREETING_TIMEOUT_S = 60.0
COORDINATOR_PORT = 7440


class ConnectionLost(Unavailable):
    """The node went away. What was asked can be asked again."""


class Line(NamedTuple):
    """A socket that has just been connected, with the means to write to it and read from it."""

    socket: socket.socket
    outbox: sockets.Outbox
    """It holds the HELLO, unless that has been sent already."""
    receiver: sockets.Receiver


class Endpoint(abc.ABC):
    """What an address stands for, and how to connect to it."""

    is_remote = False
    """Whether connecting can take seconds."""

    @abc.abstractmethod
    def connect(self, shard: int | None = None) -> Line:
        """Connect to one of a node's shards, or with None to whatever listens at the address."""

    def close(self) -> None:  # noqa: B027
        """Give up what its connections had in common. Only a remote endpoint has any such thing."""


class _UnixSocket(Endpoint):
    def __init__(self, path: str) -> None:
        self._path = path

    def connect(self, shard: int | None = None) -> Line:
        connection = socket.socket(socket.AF_UNIX)
        try:
            sockets.widen(connection)
            connection.settimeout(GREETING_TIMEOUT_S)
            with sockets.short_socket_path(self._path) as short:
                connection.connect(short)
        except OSError as error:
            connection.close()
            path = self._path.replace("\0", "@", 1)
            if isinstance(error, PermissionError):
                raise Unauthorized(
                    f"no permission to use {path}: be root, or join the group that dsecd's "
                    "configuration names"
                ) from None
            raise ConnectionLost(
                f"cannot reach dsecd at {path}: {error.strerror or error}. Start `dsecd`, set "
                "DSEC_ADDRESS, or use DSecClient.embedded()"
            ) from None
        outbox = sockets.Outbox()
        outbox.add(wire.encode(wire.HELLO, 0, {"versions": [wire.VERSION], "shard": shard}))
        return Line(connection, outbox, sockets.Receiver())


class _Coordinators(Endpoint):
    """A cluster's coordinators. A client stays with one of them for as long as that answers."""

    is_remote = True

    def __init__(self, addresses: str, token: str | None, ca_file: str | None) -> None:
        from libdsec import tls  # It is imported here because a worker's Python may lack ssl.

        self._made_from = (addresses, token, ca_file and os.path.abspath(ca_file))
        self._places = [sockets.place_of(x.strip(), COORDINATOR_PORT) for x in addresses.split(",")]
        self._places.sort(key=lambda place: os.urandom(8))  # This spreads the clients out.
        self._context = tls.context(ca_file)
        self._hello = wire.encode(wire.HELLO, 0, {"versions": [wire.VERSION], "token": token})

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self._made_from

    def connect(self, shard: int | None = None) -> Line:
        import ssl

        from libdsec import tls

        causes = []
        distrusted = 0
        places = self._places
        for number, place in enumerate(places):
            try:
                connection, cipher = tls.dial(place, self._context)
                if cipher.peer()[0] == tls.NODE:
                    connection.close()
                    raise ssl.SSLCertVerificationError("it is a node, and not a coordinator")
            except OSError as error:
                causes.append(f"{sockets.address_of(place)}: {error}")
                if isinstance(error, ssl.SSLCertVerificationError):
                    distrusted += 1
                continue
            self._places = places[number:] + places[:number]
            outbox = tls.SealingOutbox(cipher)
            outbox.add(self._hello)
            return Line(connection, outbox, tls.OpeningReceiver(cipher))
        if distrusted == len(places):
            raise Unauthorized(f"cannot trust {'; '.join(causes)}. Check DSEC_CA_FILE")
        raise ConnectionLost(f"cannot reach a coordinator at {'; '.join(causes)}")


def to_address(given: object) -> str:
    """Check an address, and write a path to a socket as one."""
    if isinstance(given, os.PathLike) or (isinstance(given, str) and given.startswith(("/", "~/"))):
        return f"unix://{os.path.abspath(local_path('address', given))}"
    if not isinstance(given, str):
        raise InvalidArgument(f"address must be text or a path, not {type(given).__name__}")
    return given


def endpoint_of(address: str, token: str | None, ca_file: str | None) -> Endpoint:
    if address.startswith("unix:///"):
        return _UnixSocket(address.removeprefix("unix://"))
    if address.startswith("unix:@"):  # an abstract socket, as a rollout's worker has
        return _UnixSocket(address.replace("unix:@", "\0", 1))
    if address.startswith("tls://"):
        return _Coordinators(address.removeprefix("tls://"), token, ca_file)
    if address.startswith("ssh://"):
        from libdsec._ssh import SshEndpoint  # Most programs need none of its imports.

        return SshEndpoint(address)
    raise InvalidArgument(
        f"{address!r} is not an address; write unix:///path/to/socket, ssh://[USER@]HOST or "
        "tls://HOST:PORT"
    )
