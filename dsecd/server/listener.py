"""Listens on the node's Unix socket, and serves the clients that may use it."""

import array
import contextlib
import errno
import logging
import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

import trio

from dsec.dsecd.common.stream import Stream
from dsec.dsecd.node import Node
from dsec.dsecd.server import dispatch
from dsec.dsecd.server.connection import Connection, refuse
from dsec.dsecd.server.direct import DirectPolicy
from dsec.dsecd.server.limits import Allowance
from libdsec import sockets
from libdsec.errors import AlreadyExists, InvalidArgument, NoCapacity, Unauthorized

log = logging.getLogger("dsec.listener")

_SO_PEERGROUPS = 59
_MAX_PEER_GROUPS = 256  # Python reads at most 1024 bytes of a socket option


def _clear_stale(path: Path, short: str) -> None:
    """Remove a socket that a dead daemon has left. `short` is its name for `connect`."""
    if not os.path.lexists(path):
        return
    if not path.is_socket():
        raise InvalidArgument(f"{path} exists and is not a socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(short) != errno.ECONNREFUSED:
            raise AlreadyExists(f"another program is listening on {path}")
    path.unlink()


@contextlib.contextmanager
def listen(path: Path, group: int | None) -> Iterator[socket.socket]:
    """Make the socket, open to root and that group, and remove it when the block ends."""
    path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        with sockets.short_socket_path(str(path)) as short:
            _clear_stale(path, short)
            listener.bind(short)
        try:
            os.chown(path, 0, group or 0)
            os.chmod(path, 0o600 if group is None else 0o660)
            listener.listen(4096)
            listener.setblocking(False)
            yield listener
        finally:
            path.unlink(missing_ok=True)


def _may_connect(client: socket.socket, group: int | None) -> bool:
    """Return whether the client is root or in the group.

    The socket's mode is not relied on, since someone may have changed it.
    """
    credentials = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    _, uid, gid = struct.unpack("iII", credentials)
    if uid == 0 or gid == group:
        return True
    try:
        groups = client.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 4 * _MAX_PEER_GROUPS)
    except OSError:
        return False
    return group in array.array("I", groups)


class Clients:
    """Accepts local clients, up to a limit, and serves each in a task of its own."""

    def __init__(self, node: Node, group: int | None, limit: int, nursery: trio.Nursery) -> None:
        self.count = 0
        self._node = node
        self._group = group
        self._limit = limit
        self._nursery = nursery

    async def _serve(self, client: socket.socket) -> None:
        with contextlib.closing(Stream(client, self._nursery)) as stream:
            self.count += 1
            try:
                if not _may_connect(client, self._group):
                    log.warning("client refused")
                    message = "only root and dsecd's configured group may connect"
                    refuse(stream, Unauthorized(message))
                elif self.count > self._limit:
                    message = f"the node has {self._limit} connections (max_connections)"
                    refuse(stream, NoCapacity(message))
                else:
                    policy = DirectPolicy(self._node, dispatch.serve, Allowance.for_local_client())
                    await Connection(stream, policy).serve()
            except Exception:
                log.exception("connection crashed")
            finally:
                self.count -= 1

    async def accept(self, listener: socket.socket) -> None:
        """Accept clients until this is cancelled."""
        while True:
            await trio.lowlevel.wait_readable(listener)
            try:
                client, _ = listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                continue
            except OSError as error:
                log.error("cannot accept a client", extra={"cause": str(error)})
                await trio.sleep(0.1)
            else:
                self._nursery.start_soon(self._serve, client)
