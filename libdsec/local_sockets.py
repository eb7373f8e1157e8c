"""Listens on a Unix socket that is closed to others, and finds out who has connected to it."""

import array
import contextlib
import errno
import os
import socket
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from libdsec.errors import AlreadyExists, InvalidArgument
from libdsec.sockets import short_socket_path

_SO_PEERGROUPS = 59
_MAX_PEER_GROUPS = 256  # Python reads at most 1024 bytes of a socket option


def _clear_stale(path: Path, short: str) -> None:
    """Remove a socket that a dead server has left. `short` is its name for `connect`."""
    if not os.path.lexists(path):
        return
    if not path.is_socket():
        raise InvalidArgument(f"{path} exists and is not a socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(short) != errno.ECONNREFUSED:
            raise AlreadyExists(f"another program is listening on {path}")
    path.unlink()


def open_listener(path: Path, group: int | None) -> socket.socket:
    """Make the socket, open to its owner and that group."""
    path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    with contextlib.ExitStack() as on_failure:
        listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        with short_socket_path(str(path)) as short:
            _clear_stale(path, short)
            listener.bind(short)
        on_failure.callback(path.unlink)
        os.chown(path, -1, os.getegid() if group is None else group)
        os.chmod(path, 0o600 if group is None else 0o660)
        listener.listen(4096)
        listener.setblocking(False)
        on_failure.pop_all()
    return listener


@contextlib.contextmanager
def listen(path: Path, group: int | None) -> Iterator[socket.socket]:
    """Make the socket, and remove it when the block ends."""
    with open_listener(path, group) as listener:
        try:
            yield listener
        finally:
            path.unlink(missing_ok=True)


class Caller(NamedTuple):
    """The user at the other end of a connection."""

    uid: int
    gid: int
    groups: Sequence[int]

    def may_connect(self, group: int | None) -> bool:
        """Return whether it is root, the server's own user, or in the group.

        A socket's mode is not relied on, since someone may have changed it.
        """
        return self.uid in (0, os.geteuid()) or group in (self.gid, *self.groups)


def caller_of(connection: socket.socket) -> Caller:
    """Ask the kernel who has made a connection. This needs Linux."""
    size = struct.calcsize("iII")
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, size)
    _, uid, gid = struct.unpack("iII", credentials)
    groups = b""
    with contextlib.suppress(OSError):  # It is in too many.
        groups = connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 4 * _MAX_PEER_GROUPS)
    return Caller(uid, gid, array.array("I", groups).tolist())
