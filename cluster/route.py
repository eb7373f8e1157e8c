"""Routes. A route is the state of one call of a client's, on its way to a node and back."""

import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple, Protocol, TypeVar

import trio

from dsec.cluster.identity import Principal
from dsec.cluster.peer import Peer, unpack
from dsec.cluster.upstream import NodeLost, Upstream, make_preface
from dsec.cluster.view import View
from dsec.cluster.watcher import WatchedNode
from libdsec import wire
from libdsec.errors import CANCELLED, DSecError, Unavailable, again, error_to_wire
from libdsec.protocol.operations import OPERATIONS

log = logging.getLogger("dsec.coordinator")

R = TypeVar("R", bound="Route")

MAX_PACKED_REQUEST_BYTES = wire.MAX_FRAME_BYTES - 16
"""The largest request that still fits in a frame once it has the header for a node."""
_MAX_BUFFERED_BYTES = wire.WINDOW_BYTES + wire.CHUNK_BYTES
_FRAME_OVERHEAD_BYTES = 64


class Request(NamedTuple):
    """A client's request, decoded, together with who sent it."""

    operation: str
    id: bytes
    arguments: dict[str, Any]
    resumed: list[int] | None
    """In a repeat, the offset that the client has reached in each stream. Otherwise None."""
    packed: wire.Buffer
    """The request as it came, which is what its node gets."""
    principal: Principal


class RouteClient(Protocol):
    """What a route needs of the connection that its call came on. `client.Client` implements it."""

    peer: Peer
    view: View
    secret: str
    """The token that the client has shown."""
    written_to: Peer
    """Where its frames were last sent. The client is read no faster than that peer takes them."""

    def add(self, route: R) -> R:
        """Count the route among the calls in flight, and return it."""

    def forget(self, route: "Route") -> None:
        """Remove the route from the calls in flight."""

    def pass_on(self, kind: int, number: int, body: memoryview) -> None:
        """Send the client a frame from a node, without decoding its body."""

    def keep_undo(self, number: int, upstream: Upstream, upstream_number: int) -> None:
        """Remember where an answered call went, so that a late CANCEL can still undo it."""


def _node_down_error(node: WatchedNode) -> dict[str, Any]:
    """Return the error for a call whose node is down. The SDK repeats it if the node may return."""
    message = f"the node {node.record['name']} ({node.id}) cannot be reached"
    is_only_a_shard = node.upstream is not None and bool(node.shard_upstreams)
    may_return = is_only_a_shard or node.may_return_soon
    return again(message) if may_return else error_to_wire(Unavailable(message))


class Route:
    """One call, which relays frames between its client and one node without decoding them.

    `Client` hands it the client's frames, and `Upstream` the node's. The call has one `number` on
    the client's connection, and another, `upstream_number`, on the node's.
    """

    outlasts_token = False
    """Whether the call goes on when its token expires or is revoked."""

    def __init__(self, client: RouteClient, number: int, request: Request) -> None:
        self.client = client
        self.number = number
        self.request = request
        self.view = client.view
        self.size = len(request.packed)
        self.is_over = False
        self.node: WatchedNode | None = None
        self.upstream: Upstream | None = None
        self.upstream_number = 0
        self._buffered: list[tuple[int, bytes]] = []
        """The frames that the client sent before the call had a node."""
        self._buffered_bytes = 0
        self._task_scopes: tuple[trio.CancelScope, ...] = ()

    def forward(self, node: WatchedNode, preface: object = None, packed: wire.Buffer = b"") -> None:
        """Send the request to the node, followed by any frames that were buffered.

        The default preface names only the project. `packed` replaces the request that came.
        """
        if self.is_over:
            return
        request = self.request
        upstream = node.upstream_for(request.operation, request.id, request.arguments)
        if not upstream:
            self.end(wire.ERROR, _node_down_error(node))
            return
        self.node = node
        self.upstream = upstream
        preface = preface or make_preface(self.request.principal.project)
        self.upstream_number = self.upstream.begin(self, packed or self.request.packed, preface)
        self.client.written_to = self.upstream.peer
        while self._buffered:
            kind, body = self._buffered.pop(0)
            self.from_client(kind, body)

    def from_client(self, kind: int, body: wire.Buffer) -> None:
        """Relay a DATA, CREDIT or CANCEL frame to the node, or buffer it until there is one."""
        if self.upstream:
            self.upstream.peer.pass_on(kind, self.upstream_number, body)
            self.client.written_to = self.upstream.peer
        elif kind == wire.CANCEL:
            self.end(wire.ERROR, CANCELLED)
        else:
            self._buffered_bytes += len(body) + _FRAME_OVERHEAD_BYTES
            if self._buffered_bytes > _MAX_BUFFERED_BYTES:
                raise wire.ProtocolError("input was sent without credit")
            self._buffered.append((kind, bytes(body)))

    def from_node(self, kind: int, body: memoryview) -> None:
        """Relay a frame to the client. A REPLY or an ERROR ends the call."""
        if not self.is_over:
            self.client.pass_on(kind, self.number, body)
            if kind == wire.REPLY and OPERATIONS[self.request.operation].undoable:
                assert self.upstream
                self.client.keep_undo(self.number, self.upstream, self.upstream_number)
            if kind == wire.REPLY or kind == wire.ERROR:
                self.close()

    def on_node_lost(self) -> None:
        """End the call with an error, since the connection to its node has closed."""
        assert self.node
        self.end(wire.ERROR, _node_down_error(self.node))

    def on_client_lost(self, *, may_return: bool) -> None:
        """Tell the node that the client has gone. If it `may_return`, the node keeps the call."""
        if self.upstream:
            self.upstream.peer.send(wire.DROP, self.upstream_number, may_return)
        self.close()

    def end(self, kind: int, body: object) -> None:
        """Answer the call with a REPLY or an ERROR of the coordinator's own, unless it is over."""
        if not self.is_over:
            self.client.peer.send(kind, self.number, body)
            self.close()

    def fail(self, error: DSecError) -> None:
        """Answer the call with an error. NodeLost makes the SDK repeat the request."""
        if isinstance(error, NodeLost):
            self.end(wire.ERROR, again(str(error)))
        else:
            self.end(wire.ERROR, error_to_wire(error))

    def close(self) -> None:
        """Mark the call as over, and cancel its tasks. Nothing is sent."""
        self.is_over = True
        self.client.forget(self)
        for scope in self._task_scopes:
            scope.cancel()

    def start_task(self, work: Callable[[], Awaitable[object]]) -> None:
        """Run `work` in a task that ends with the call. If it raises, the call fails with that."""

        async def run(scope: trio.CancelScope) -> None:
            try:
                with scope:
                    await work()
            except DSecError as error:
                self.fail(error)
            except Exception as error:
                log.exception("request crashed", extra={"operation": self.request.operation})
                self.fail(Unavailable(f"the coordinator failed: {error!r}"))
            self.view.writes.flush()

        if not self.is_over:
            scope = trio.CancelScope()
            self._task_scopes += (scope,)
            self.view.nursery.start_soon(run, scope)


class OwnRoute(Route):
    """A call that the coordinator answers itself, and for which it can stream output."""

    def __init__(self, client: RouteClient, number: int, request: Request) -> None:
        super().__init__(client, number, request)
        self._credit = wire.WINDOW_BYTES
        self._waiting_for_credit = trio.lowlevel.ParkingLot()

    def from_client(self, kind: int, body: wire.Buffer) -> None:
        if kind != wire.CREDIT:
            super().from_client(kind, body)
            return
        match unpack(body):
            case [wire.STDOUT, int(amount)]:
                self._credit += amount
        self._waiting_for_credit.unpark_all()

    async def write(self, data: bytes | bytearray) -> None:
        """Send output to the client, as fast as its credit allows."""
        for start in range(0, len(data), wire.CHUNK_BYTES):
            chunk = bytes(data[start : start + wire.CHUNK_BYTES])
            while self._credit < len(chunk):
                await self._waiting_for_credit.park()
            self._credit -= len(chunk)
            self.client.peer.send(wire.DATA, self.number, (wire.STDOUT, chunk))
            self.view.writes.flush()
            await self.client.peer.drain()

    async def write_rows(self, rows: Iterable[object]) -> None:
        """Send dataclass instances as the rows of a listing."""
        await self.write(b"".join(wire.encode_row(vars(row)) for row in rows))
