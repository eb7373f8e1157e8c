"""One call of a client's, on its way to a node and back."""

import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple, Protocol, TypeVar

import trio

from dsec.cluster.identity import Holder
from dsec.cluster.peer import Peer, unpack
from dsec.cluster.upstream import NodeLost, Upstream
from dsec.cluster.view import View
from dsec.cluster.watcher import Member
from libdsec import wire
from libdsec.errors import CANCELLED, DSecError, Unavailable, again, error_to_wire

log = logging.getLogger("dsec.coordinator")

R = TypeVar("R", bound="Route")

_MOST_EARLY_BYTES = wire.WINDOW_BYTES + wire.CHUNK_BYTES
_UNDOABLE = frozenset(
    ("create", "restore", "fork", "verify", "start_rollout", "spawn", "open_session")
)


class Request(NamedTuple):
    operation: str
    id: bytes
    arguments: dict[str, Any]
    resumed: list[int] | None
    packed: wire.Buffer
    holder: Holder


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


def absence(member: Member) -> dict[str, Any]:
    """The error for a call that needs a node which is down."""
    message = f"the node {member.record['name']} ({member.id}) cannot be reached"
    return again(message) if member.may_return_soon else error_to_wire(Unavailable(message))


class Route:
    outlasts_token = False

    def __init__(self, client: RouteClient, number: int, request: Request) -> None:
        self.client, self.number, self.request = client, number, request
        self.view: View = client.view
        self.size = len(request.packed)
        self.is_over = False
        self.member: Member | None = None
        self.upstream: Upstream | None = None
        self.upstream_number = 0
        self._early: list[tuple[int, bytes]] = []
        self._early_bytes = 0
        self._scopes: tuple[trio.CancelScope, ...] = ()

    def forward(self, member: Member, preface: object = None, packed: wire.Buffer = b"") -> None:
        if self.is_over:
            return
        if not member.upstream:
            self.end(wire.ERROR, absence(member))
            return
        self.member, self.upstream = member, member.upstream
        preface = preface or (self.request.holder.project, None, False, None)
        self.upstream_number = self.upstream.begin(self, packed or self.request.packed, preface)
        self.client.written_to = self.upstream.peer
        while self._early:
            self.from_client(*self._early.pop(0))

    def from_client(self, kind: int, body: wire.Buffer) -> None:
        if self.upstream:
            self.upstream.peer.pass_on(kind, self.upstream_number, body)
            self.client.written_to = self.upstream.peer
        elif kind == wire.CANCEL:
            self.end(wire.ERROR, CANCELLED)
        else:
            self._early_bytes += len(body) + 64
            if self._early_bytes > _MOST_EARLY_BYTES:
                raise wire.ProtocolError("input was sent without credit")
            self._early.append((kind, bytes(body)))

    def from_node(self, kind: int, body: memoryview) -> None:
        if not self.is_over:
            self.client.pass_on(kind, self.number, body)
            if kind == wire.REPLY and self.request.operation in _UNDOABLE:
                assert self.upstream
                self.client.keep_undo(self.number, self.upstream, self.upstream_number)
            if kind == wire.REPLY or kind == wire.ERROR:
                self.close()

    def lose_node(self) -> None:
        assert self.member
        self.end(wire.ERROR, absence(self.member))

    def lose_client(self, *, may_return: bool) -> None:
        """If it may, the node waits for it."""
        if self.upstream:
            self.upstream.peer.send(wire.DROP, self.upstream_number, may_return)
        self.close()

    def end(self, kind: int, body: object) -> None:
        if not self.is_over:
            self.client.peer.send(kind, self.number, body)
            self.close()

    def fail(self, error: DSecError) -> None:
        self.end(
            wire.ERROR, again(str(error)) if isinstance(error, NodeLost) else error_to_wire(error)
        )

    def close(self) -> None:
        self.is_over = True
        self.client.forget(self)
        for scope in self._scopes:
            scope.cancel()

    def go_on_with(self, work: Callable[[], Awaitable[object]]) -> None:
        """In a task, which ends with the call. An error of its is the call's answer."""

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
            self._scopes += (trio.CancelScope(),)
            self.view.nursery.start_soon(run, self._scopes[-1])


class OwnRoute(Route):
    """A call that the coordinator answers itself."""

    def __init__(self, client: RouteClient, number: int, request: Request) -> None:
        super().__init__(client, number, request)
        self._credit, self._credited = wire.WINDOW_BYTES, trio.lowlevel.ParkingLot()

    def from_client(self, kind: int, body: wire.Buffer) -> None:
        if kind != wire.CREDIT:
            return super().from_client(kind, body)
        match unpack(body):
            case [wire.STDOUT, int(amount)]:
                self._credit += amount
        self._credited.unpark_all()
        return None

    async def write(self, data: bytes | bytearray) -> None:
        for at in range(0, len(data), wire.CHUNK_BYTES):
            piece = bytes(data[at : at + wire.CHUNK_BYTES])
            while self._credit < len(piece):
                await self._credited.park()
            self._credit -= len(piece)
            self.client.peer.send(wire.DATA, self.number, (wire.STDOUT, piece))
            self.view.writes.flush()
            await self.client.peer.drain()

    async def write_rows(self, rows: Iterable[object]) -> None:
        await self.write(b"".join(wire.encode_row(vars(row)) for row in rows))
