"""Listens on the node's Unix socket, and serves the clients that may use it."""

import array
import contextlib
import errno
import logging
import os
import socket
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import trio

from dsec.dsecd.common.board import Figure
from dsec.dsecd.common.inbox import Inbox, Peer
from dsec.dsecd.common.stream import Stream
from dsec.dsecd.node import Node
from dsec.dsecd.server import dispatch, redirects
from dsec.dsecd.server.connection import Connection, Policy, peek_at_hello, refuse
from dsec.dsecd.server.direct import DirectPolicy
from dsec.dsecd.server.limits import Allowance
from dsec.dsecd.server.remote import RemoteClients, Tunnel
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
    """Serves local clients, up to a limit, each in a task of its own.

    A supervisor is given `inbox_of`, which returns where a connection with that HELLO belongs, or
    None if it is the supervisor's own.
    """

    def __init__(
        self,
        node: Node,
        group: int | None,
        limit: int,
        inbox_of: Callable[[dict[str, object]], Inbox | None] | None = None,
    ) -> None:
        self._node = node
        self._group = group
        self._limit = limit
        self._inbox_of = inbox_of
        self._serve_request = dispatch.serve if node.host.role.is_alone else redirects.serve
        self._remote_clients = RemoteClients(node, self._serve_request)
        self._count = node.host.board[Figure.CONNECTIONS]

    def start_serving(self, client: socket.socket) -> None:
        self._node.nursery.start_soon(self._serve, client)

    async def _serve(self, client: socket.socket) -> None:
        with contextlib.closing(Stream(client, self._node.nursery)) as stream:
            self._count.own += 1
            try:
                if not _may_connect(client, self._group):
                    log.warning("client refused")
                    message = "only root and dsecd's configured group may connect"
                    refuse(stream, Unauthorized(message))
                elif self._count.own > self._limit:
                    message = f"the node has {self._limit} connections (max_connections)"
                    refuse(stream, NoCapacity(message))
                else:
                    await self._serve_or_pass_on(stream)
            except Exception:
                log.exception("connection crashed")
            finally:
                self._count.own -= 1

    async def _serve_or_pass_on(self, stream: Stream) -> None:
        """Serve a connection as its HELLO calls for, unless it belongs to another process."""
        began = trio.current_time()
        hello = await peek_at_hello(stream.socket)
        if hello and self._inbox_of and (inbox := self._inbox_of(hello)):
            await inbox.put(Peer.CLIENT, stream.socket)
            return
        policy: Policy[Any]
        if tunnel := Tunnel.from_hello(hello):
            policy = self._remote_clients.policy_for(tunnel)
        else:
            policy = DirectPolicy(self._node, self._serve_request, Allowance.for_local_client())
        policy.hello["shards"] = self._node.host.role.shard_count
        await Connection[Any](stream, policy, waited_s=trio.current_time() - began).serve()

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
                self.start_serving(client)
