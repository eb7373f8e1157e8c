"""Listens on the node's Unix socket, and serves the clients that may use it."""

import contextlib
import logging
import socket
from collections.abc import Callable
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
from libdsec import local_sockets
from libdsec.errors import NoCapacity, Unauthorized

log = logging.getLogger("dsec.listener")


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
                if not local_sockets.caller_of(client).may_connect(self._group):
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
