"""The policy for a client on another machine, which reaches the node's socket through ssh.

The node cannot tell whether such a client has gone or only lost its tunnel. So its calls run on for
a while after their connection, unless the client has said that it is leaving.
"""

import math
import weakref
from typing import Any, NamedTuple

from dsec.dsecd.core.usage import LOCAL
from dsec.dsecd.node import Node
from dsec.dsecd.server import dispatch
from dsec.dsecd.server.connection import Connection
from dsec.dsecd.server.limits import Allowance
from dsec.dsecd.server.requests import Request
from dsec.dsecd.server.resumable_call import Answer, ResumableCall
from dsec.dsecd.server.resumable_calls import ResumableCalls
from libdsec import wire


class Tunnel(NamedTuple):
    """What a remote client says of itself, in the field `remote` of its HELLO."""

    client_id: bytes
    number: int
    """This rises with each new tunnel of that client."""
    is_leaving: bool
    """Whether the connection serves only to say that the client has been closed."""

    @classmethod
    def from_hello(cls, hello: dict[str, object] | None) -> "Tunnel | None":
        match hello:
            case {"remote": [bytes(client_id), int(number), bool(is_leaving), *_]}:
                return cls(client_id, number, is_leaving)
        return None


class RemoteClients:
    """Knows one process's remote clients, for as long as they have a connection or a call."""

    def __init__(self, node: Node, serve: dispatch.Server) -> None:
        self._node = node
        self._calls = ResumableCalls(node, serve)
        self._clients = weakref.WeakValueDictionary[bytes, _Client]()
        self._is_sweeping = False

    def policy_for(self, tunnel: Tunnel) -> "RemotePolicy":
        """Return the policy for a new connection, and end what that connection makes obsolete."""
        if not self._is_sweeping:  # Most nodes never have such a client, and need no timer.
            self._is_sweeping = True
            self._node.nursery.start_soon(self._calls.keep_sweeping)
        client = self._clients.setdefault(tunnel.client_id, _Client())
        # sshd may take minutes to notice a dead tunnel, and a call could wait to write to it.
        for connection, number in [*client.connections.items()]:
            if number < tunnel.number or tunnel.is_leaving:
                connection.stream.close()
        for call in [*client.calls] if tunnel.is_leaving else ():
            self._calls.abandon(call)
        return RemotePolicy(self._node, self._calls, client, tunnel.number)


class _Client:
    """One remote client. Its policies and its calls keep this alive."""

    def __init__(self) -> None:
        self.connections: dict[Connection[ResumableCall], int] = {}
        """Those that have carried a request, each with the number of its tunnel."""
        self.calls: set[ResumableCall] = set()
        self.allowance = Allowance.for_local_client()

    def holds(self) -> list[ResumableCall]:
        """Return the calls that hold a port open, and have lost their connection.

        A client never repeats those, so they last for as long as it has any connection.
        """
        return [each for each in self.calls if each.operation == "connect" and each.has_lost_route]


class RemotePolicy:
    """Hands one connection's requests to `ResumableCalls`, where they outlive the connection."""

    peer = "remote client"
    max_backlog_bytes = math.inf

    def __init__(self, node: Node, calls: ResumableCalls, client: _Client, tunnel: int) -> None:
        self.hello: dict[str, object] = {}
        self._node = node
        self._calls = calls
        self._client = client
        self._tunnel = tunnel

    def on_request(
        self, connection: Connection[ResumableCall], number: int, request: Request
    ) -> None:
        if number == 0 or connection.find(number):
            raise wire.ProtocolError(f"call number {number} is in use")
        client = self._client
        if connection not in client.connections:
            client.connections[connection] = self._tunnel
            self._renew_holds()
        begun = self._calls.begin(
            connection.route(number), request, LOCAL, client.allowance, self._close_once_sent
        )
        if isinstance(begun, Answer):
            connection.undos.keep(number, begun.undo)
            return
        connection.add(begun)
        if begun not in client.calls:
            client.calls.add(begun)
            begun.on_finalize.append(lambda delivered: client.calls.discard(begun))
        if begun.answer:  # It had ended while its client was away.
            self._node.nursery.start_soon(self._close_once_sent, begun)

    async def _close_once_sent(self, call: ResumableCall) -> None:
        """Release a call whose answer has left. If that is lost, a repeat gets the saved one."""
        route = call.route
        if call.has_lost_route or not await route.stream.flush() or call.route != route:
            return
        self._calls.close(call, delivered=True)
        for connection in self._client.connections:
            if connection.stream is route.stream:
                connection.remove(route.number)

    def on_frame(
        self, connection: Connection[ResumableCall], kind: int, number: int, body: Any
    ) -> None:
        if kind not in (wire.DATA, wire.CREDIT):
            raise wire.ProtocolError(f"frame kind {kind} is out of place")
        if call := connection.find(number):
            self._calls.deliver(call, kind, body)

    def on_close(self, connection: Connection[ResumableCall]) -> None:
        """Leave the calls running, so that the client can resume them on another connection."""
        self._client.connections.pop(connection, None)
        for call in connection.open_calls():
            if not call.is_abandoned:
                self._calls.detach(call)
        self._renew_holds()

    def _renew_holds(self) -> None:
        for call in self._client.holds():
            self._calls.detach(call)
            if self._client.connections:
                call.abandon_at = math.inf
