"""The policy for a client that is connected to the node itself, and not through a coordinator."""

from typing import Any

from dsec.dsecd.core.call import ClientCall
from dsec.dsecd.handling import repeats
from dsec.dsecd.node import Node
from dsec.dsecd.server import dispatch, requests
from dsec.dsecd.server.connection import Connection, refuse
from dsec.dsecd.server.limits import Allowance
from dsec.dsecd.server.requests import Request
from libdsec import wire
from libdsec.errors import NoCapacity


class DirectPolicy:
    """Ties each call to its connection, so that the calls are cancelled when the client goes.

    A local client and a rollout's worker differ only in their allowance and in `serve`, which is
    where a worker's requests are checked.
    """

    peer = "client"

    def __init__(self, node: Node, serve: dispatch.Server, allowance: Allowance) -> None:
        self.hello: dict[str, object] = {}
        self.max_backlog_bytes = allowance.backlog_bytes
        self._node = node
        self._serve = serve
        self._allowance = allowance

    def on_request(self, connection: Connection[ClientCall], number: int, request: Request) -> None:
        if number == 0 or connection.find(number):
            raise wire.ProtocolError(f"call number {number} is in use")
        allowance = self._allowance
        if not allowance.fits(request.size):
            limits = f"{allowance.calls} requests, or {allowance.request_bytes >> 20} MiB of them"
            error = NoCapacity(f"a connection may have {limits}, in flight")
            refuse(connection.stream, error, number)
            return
        allowance.take(request.size)
        call = ClientCall(connection.route(number), request.id, request.resumed, allowance.unread)
        connection.add(call)
        connection.nursery.start_soon(self._run, connection, call, request, name=request.operation)

    def on_frame(
        self, connection: Connection[ClientCall], kind: int, number: int, body: Any
    ) -> None:
        if kind not in (wire.DATA, wire.CREDIT):
            raise wire.ProtocolError(f"frame kind {kind} is out of place")
        if call := connection.find(number):
            call.deliver(kind, body)

    def on_close(self, connection: Connection[ClientCall]) -> None:
        """Do nothing, since the calls end with the connection's nursery."""

    async def _run(
        self, connection: Connection[ClientCall], call: ClientCall, request: Request
    ) -> None:
        was_sent = False
        try:
            await requests.run(self._node, call, request, self._serve, self._allowance)
            connection.remove(call.route.number)
            was_sent = await connection.stream.flush()
        finally:
            repeats.release_handles(call, request.operation, was_sent=was_sent)
