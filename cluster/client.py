"""One connection to the coordinator: a client with a token, or a node or an operator with a key."""

import contextlib
import logging
import math
import time
from collections import OrderedDict
from typing import TypeVar

import trio

from dsec.cluster import membership, recovery, routing
from dsec.cluster.identity import Holder
from dsec.cluster.peer import Peer, check_input, unpack
from dsec.cluster.route import Request, Route
from dsec.cluster.upstream import Upstream
from dsec.cluster.view import View
from libdsec import tls, wire
from libdsec.errors import (
    DSecError,
    InvalidArgument,
    NoCapacity,
    Unauthorized,
    Unsupported,
    error_to_wire,
)

log = logging.getLogger("dsec.coordinator")

R = TypeVar("R", bound=Route)

MAX_CALLS, MAX_REQUEST_BYTES, MAX_BACKLOG_BYTES = 1 << 16, 1 << 30, 128 << 20
GREETING_TIMEOUT_S = 10
_MOST_UNDOS = 1 << 15
_MOST_HELLO_BYTES = 4096
_NEWS_WITHIN_S = 0.5  # a token that another worker has just made


class Client:
    def __init__(self, peer: Peer, view: View, role: str | None, name: str | None) -> None:
        """`role` and `name` are those in its certificate, if it has one."""
        self.peer, self.view, self.secret = peer, view, ""
        self.written_to = peer
        """It is read no faster than that one takes what it sends."""
        self.is_greeted = False
        self._node_name = name if role == tls.NODE else None
        self._is_operator = role == tls.OPERATOR
        self._token_error: Unauthorized | None = None
        """Set once its token has ended. The connection is then cut, as soon as it has no calls."""
        self._routes: dict[int, Route] = {}
        self._undos: OrderedDict[int, tuple[Upstream, int]] = OrderedDict()
        self._bytes = 0
        self._holder: Holder | None = None
        self._checked_under = view.rights_changed
        self._early: list[tuple[int, int, memoryview]] = []
        self._may_return = False

    def add(self, route: R) -> R:
        self._routes[route.number] = route
        self._bytes += route.size
        return route

    def forget(self, route: Route) -> None:
        if self._routes.pop(route.number, None):
            self._bytes -= route.size
            self._cut_if_unauthorized()

    def _cut_if_unauthorized(self) -> None:
        if self._token_error and not self._routes:
            self.peer.send(wire.ERROR, 0, error_to_wire(self._token_error))
            self.peer.close()

    def hang_up(self) -> None:
        """End the connection, and leave its calls for the client to take up again."""
        self._may_return = True
        self.peer.close()

    def keep_undo(self, number: int, upstream: Upstream, upstream_number: int) -> None:
        self._undos[number] = (upstream, upstream_number)
        if len(self._undos) > _MOST_UNDOS:
            self._undos.popitem(last=False)

    def pass_on(self, kind: int, number: int, body: memoryview) -> None:
        """One that falls far behind is hung up on. Its calls go on, and it takes them up again."""
        self.peer.pass_on(kind, number, body)
        if self.peer.backlog > MAX_BACKLOG_BYTES:
            self.hang_up()

    def _holder_now(self) -> Holder:
        holder = self._holder
        if not holder or self._checked_under.is_set() or holder.expires_at <= time.time():
            self._holder, self._checked_under = None, self.view.rights_changed
            self._holder = holder = self.view.directory.holder(self.secret)
        return holder

    async def _keep_checking(self) -> None:
        """The connection and its calls in flight end with their token."""
        while True:
            try:
                left_s = self._holder_now().expires_at - time.time()
            except Unauthorized as error:
                for route in [*self._routes.values()]:
                    if not route.outlasts_token:
                        self.peer.send(wire.ERROR, route.number, error_to_wire(error))
                        route.lose_client(may_return=False)
                self._token_error = error
                self._cut_if_unauthorized()
                self.view.writes.flush()
                return
            with trio.move_on_after(left_s):
                await self._checked_under.wait()

    def _begin(self, number: int, body: memoryview) -> None:
        parts = wire.split_request(unpack(body))
        if number == 0 or number in self._routes:
            raise wire.ProtocolError(f"call number {number} is in use")
        try:
            if len(self._routes) >= MAX_CALLS or self._bytes + len(body) > MAX_REQUEST_BYTES:
                raise NoCapacity(f"a connection may have {MAX_CALLS} requests, or 1 GiB, in flight")
            if len(body) > wire.MAX_FRAME_BYTES - 16:
                raise InvalidArgument("the request is too large")
            routing.begin(self, number, Request(*parts, bytes(body), self._holder_now()))
        except DSecError as error:
            if route := self._routes.get(number):
                route.fail(error)
            else:
                self.peer.send(wire.ERROR, number, error_to_wire(error))

    def _take(self, kind: int, number: int, body: memoryview) -> None:
        """A node's connection is shared, so nothing is passed on that it would hang up for."""
        if kind == wire.REQUEST:
            return self._begin(number, body)
        if kind == wire.DATA:
            check_input(body)
        elif kind not in (wire.CREDIT, wire.CANCEL):
            raise wire.ProtocolError(f"frame kind {kind} is out of place")
        else:
            unpack(body)
        if len(body) > (wire.CHUNK_BYTES + 16 if kind == wire.DATA else 64):
            raise wire.ProtocolError("a frame is too large for its kind")
        if route := self._routes.get(number):
            route.from_client(kind, body)
        elif kind == wire.CANCEL and (undo := self._undos.pop(number, None)):
            undo[0].peer.send(wire.CANCEL, undo[1], None)
        return None

    def _keep_early(self, kind: int, number: int, body: memoryview) -> None:
        self._early.append((kind, number, body))
        self.peer.most_frame_bytes = wire.MAX_FRAME_BYTES

    async def _next_early(self) -> tuple[int, int, memoryview]:
        while not self._early:
            if not await self.peer.read(self._keep_early):
                raise ConnectionResetError
        return self._early.pop(0)

    async def _greet(self) -> None:
        self.peer.most_frame_bytes = _MOST_HELLO_BYTES
        self.peer.read_early(self._keep_early)
        kind, _, body = await self._next_early()
        match kind, unpack(body):
            case wire.HELLO, {"versions": list(versions), **rest}:
                if wire.VERSION not in versions:
                    raise Unsupported(
                        f"this cluster speaks only protocol {wire.VERSION}; upgrade it"
                    )
                self.secret = str(rest.get("token") or "")
            case _:
                raise wire.ProtocolError("the first frame must be HELLO")
        if not (self._node_name or self._is_operator):
            with trio.move_on_after(_NEWS_WITHIN_S if self.secret else 0):
                while not self._is_known():
                    await self.view.rights_changed.wait()
            self._holder_now()
        self.is_greeted = True
        self.peer.send(wire.HELLO, 0, {"version": wire.VERSION})

    def _is_known(self) -> bool:
        with contextlib.suppress(Unauthorized):
            return bool(self._holder_now())
        return False

    async def _hear_announcements(self, name: str) -> None:
        while True:
            _, number, body = await self._next_early()
            operation, _, arguments, _ = wire.split_request(unpack(body))
            if operation != "announce":
                raise Unauthorized("a node's certificate is only for announcing it")
            await membership.announce(self.view, name, arguments)
            self.peer.send(wire.REPLY, number, None)
            self.view.writes.flush()

    async def _serve_operator(self) -> None:
        while True:
            _, number, body = await self._next_early()
            operation, _, arguments, _ = wire.split_request(unpack(body))
            if operation not in recovery.OPERATIONS:
                raise Unsupported(f"this coordinator has no operation {operation[:64]!r} for a key")
            log.info("operator's request", extra={"operation": operation})
            reply = await recovery.OPERATIONS[operation](self.view, arguments)
            self.peer.send(wire.REPLY, number, reply)
            self.view.writes.flush()

    async def _pass_on_all(self) -> None:
        while self._early:
            self._take(*self._early.pop(0))
        self.view.writes.flush()
        while await self.peer.read(self._take):
            if self.written_to.backlog or self.peer.backlog > MAX_BACKLOG_BYTES // 2:
                await self.written_to.drain()
            if self.peer.backlog > MAX_BACKLOG_BYTES:
                raise wire.ProtocolError("it goes on asking, and reads no answers")

    async def serve(self, greeting: trio.CancelScope) -> None:
        """`greeting` is the caller's, and has a deadline until the client has shown its token."""
        refusal: DSecError | None = None
        checking = trio.CancelScope()

        async def keep_checking() -> None:
            with checking:
                await self._keep_checking()

        try:
            await self._greet()
            greeting.deadline = math.inf
            if self._node_name:
                await self._hear_announcements(self._node_name)
            if self._is_operator:
                await self._serve_operator()
            self.view.nursery.start_soon(keep_checking)
            await self._pass_on_all()
        except wire.ProtocolError as error:
            refusal = InvalidArgument(f"protocol error: {error}")
        except DSecError as error:
            refusal = error
        except OSError as error:
            self._may_return |= isinstance(error, TimeoutError)  # its link, and not it, has gone
        finally:
            checking.cancel()
            for route in [*self._routes.values()]:
                route.lose_client(may_return=self._may_return)
            if refusal:
                self.peer.send(wire.ERROR, 0, error_to_wire(refusal))
            self.peer.close()
            self.view.writes.flush()
