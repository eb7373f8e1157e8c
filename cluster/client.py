"""Serves one connection that a coordinator has accepted.

The other end is a client with a token, a node that announces itself, a host with a join secret, or
an operator. The last three prove who they are with a certificate.
"""

import logging
import math
import time
from collections import OrderedDict
from typing import Any, TypeVar

import trio

from dsec.cluster import membership, recovery, routing
from dsec.cluster.identity import Principal
from dsec.cluster.node_authority import Holder
from dsec.cluster.peer import Peer, check_data_frame, unpack
from dsec.cluster.route import MAX_PACKED_REQUEST_BYTES, Request, Route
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
from libdsec.protocol.cluster_requests import Announce, Enroll
from libdsec.protocol.decoding import decode, decoder_of

log = logging.getLogger("dsec.coordinator")

R = TypeVar("R", bound=Route)

MAX_CALLS = 1 << 16
MAX_REQUEST_BYTES = 1 << 30
"""The limit on the total size of a connection's requests in flight."""
MAX_BACKLOG_BYTES = 128 << 20
"""How much may be waiting for a client to read it."""
HELLO_TIMEOUT_S = 10
_MAX_UNDOS = 1 << 15
_MAX_HELLO_BYTES = 4096
_MAX_DATA_BYTES = wire.CHUNK_BYTES + 16
_MAX_CONTROL_BYTES = 64
_NEW_TOKEN_TIMEOUT_S = 0.5
"""How long an unknown token is waited for, since another worker may have only just made it."""


class Client:
    """One accepted connection, with its token and the routes of its calls in flight.

    The worker calls `serve`. The routes use the part that `route.RouteClient` describes.
    """

    def __init__(self, peer: Peer, view: View, holder: Holder) -> None:
        self.peer = peer
        self.view = view
        self.secret = ""
        self.written_to = peer
        self.is_authenticated = False
        self._holder = holder
        self._routes: dict[int, Route] = {}
        self._request_bytes = 0
        self._undos: OrderedDict[int, tuple[Upstream, int]] = OrderedDict()
        self._principal: Principal | None = None
        self._principal_is_stale = view.rights_changed
        """An event that is set when any token or project changes after `_principal` was made."""
        self._token_error: Unauthorized | None = None
        """Set once the token has ended. The connection is then cut, as soon as it has no calls."""
        self._queued_frames: list[tuple[int, int, memoryview]] = []
        self._may_return = False
        """Whether the nodes are to keep the calls when the connection ends."""

    def add(self, route: R) -> R:
        self._routes[route.number] = route
        self._request_bytes += route.size
        return route

    def forget(self, route: Route) -> None:
        if self._routes.pop(route.number, None):
            self._request_bytes -= route.size
            self._close_if_unauthorized()

    def keep_undo(self, number: int, upstream: Upstream, upstream_number: int) -> None:
        self._undos[number] = (upstream, upstream_number)
        if len(self._undos) > _MAX_UNDOS:
            self._undos.popitem(last=False)

    def pass_on(self, kind: int, number: int, body: memoryview) -> None:
        """Send the client a node's frame, and hang up on a client that has fallen far behind."""
        self.peer.pass_on(kind, number, body)
        if self.peer.backlog > MAX_BACKLOG_BYTES:
            self.hang_up()

    def hang_up(self) -> None:
        """Close the connection. Its calls go on, and the client can resume them on another."""
        self._may_return = True
        self.peer.close()

    def _close_if_unauthorized(self) -> None:
        if self._token_error and not self._routes:
            self.peer.send(wire.ERROR, 0, error_to_wire(self._token_error))
            self.peer.close()

    def _current_principal(self) -> Principal:
        """Return what the token allows now, or raise Unauthorized. The result is cached."""
        cached = self._principal
        if cached and not self._principal_is_stale.is_set() and cached.expires_at > time.time():
            return cached
        self._principal = None  # It stays so if the token has ended.
        self._principal_is_stale = self.view.rights_changed
        self._principal = self.view.access.authenticate(self.secret)
        return self._principal

    def _has_a_valid_token(self) -> bool:
        try:
            self._current_principal()
        except Unauthorized:
            return False
        return True

    async def _watch_token(self) -> None:
        """Wait until the token expires or is revoked, and then end the calls and the connection."""
        while True:
            try:
                left_s = self._current_principal().expires_at - time.time()
            except Unauthorized as error:
                for route in list(self._routes.values()):
                    if not route.outlasts_token:
                        self.peer.send(wire.ERROR, route.number, error_to_wire(error))
                        route.on_client_lost(may_return=False)
                self._token_error = error
                self._close_if_unauthorized()
                self.view.writes.flush()
                return
            with trio.move_on_after(left_s):
                await self._principal_is_stale.wait()

    def _begin_call(self, number: int, body: memoryview) -> None:
        operation, request_id, arguments, resumed = wire.split_request(unpack(body))
        if number == 0 or number in self._routes:
            raise wire.ProtocolError(f"call number {number} is in use")
        try:
            total_bytes = self._request_bytes + len(body)
            if len(self._routes) >= MAX_CALLS or total_bytes > MAX_REQUEST_BYTES:
                raise NoCapacity(f"a connection may have {MAX_CALLS} requests, or 1 GiB, in flight")
            if len(body) > MAX_PACKED_REQUEST_BYTES:
                raise InvalidArgument("the request is too large")
            principal = self._current_principal()
            request = Request(operation, request_id, arguments, resumed, bytes(body), principal)
            routing.begin(self, number, request)
        except DSecError as error:
            if route := self._routes.get(number):
                route.fail(error)
            else:
                self.peer.send(wire.ERROR, number, error_to_wire(error))

    def _on_frame(self, kind: int, number: int, body: memoryview) -> None:
        """Begin a call, or hand a frame to its call's route.

        All clients share a node's connection, so nothing is passed on that would make the node
        hang up.
        """
        if kind == wire.REQUEST:
            self._begin_call(number, body)
            return
        if kind == wire.DATA:
            check_data_frame(body)
            max_bytes = _MAX_DATA_BYTES
        elif kind in (wire.CREDIT, wire.CANCEL):
            unpack(body)  # This raises if the body is malformed.
            max_bytes = _MAX_CONTROL_BYTES
        else:
            raise wire.ProtocolError(f"frame kind {kind} is out of place")
        if len(body) > max_bytes:
            raise wire.ProtocolError("a frame is too large for its kind")
        if route := self._routes.get(number):
            route.from_client(kind, body)
        elif kind == wire.CANCEL and number in self._undos:
            upstream, upstream_number = self._undos.pop(number)
            upstream.peer.send(wire.CANCEL, upstream_number, None)

    def _queue_frame(self, kind: int, number: int, body: memoryview) -> None:
        self._queued_frames.append((kind, number, body))
        self.peer.max_frame_bytes = wire.MAX_FRAME_BYTES  # Only the first frame has to be small.

    async def _next_frame(self) -> tuple[int, int, memoryview]:
        while not self._queued_frames:
            if not await self.peer.read(self._queue_frame):
                raise ConnectionResetError
        return self._queued_frames.pop(0)

    async def _next_request(self) -> tuple[int, str, dict[str, Any]]:
        """Return the call number, the operation and the arguments of the next request."""
        _, number, body = await self._next_frame()
        operation, _, arguments, _ = wire.split_request(unpack(body))
        return number, operation, arguments

    async def _exchange_hellos(self) -> None:
        """Read the HELLO, check its token unless a certificate stands in for it, and answer."""
        self.peer.max_frame_bytes = _MAX_HELLO_BYTES
        self.peer.read_buffered(self._queue_frame)
        kind, _, body = await self._next_frame()
        match kind, unpack(body):
            case wire.HELLO, {"versions": list(versions), **rest}:
                if wire.VERSION not in versions:
                    raise Unsupported(
                        f"this cluster speaks only protocol {wire.VERSION}; upgrade it"
                    )
                self.secret = str(rest.get("token") or "")
            case _:
                raise wire.ProtocolError("the first frame must be HELLO")
        if self._holder.role not in (tls.NODE, tls.JOIN_SECRET, tls.OPERATOR):
            with trio.move_on_after(_NEW_TOKEN_TIMEOUT_S if self.secret else 0):
                while not self._has_a_valid_token():
                    await self.view.rights_changed.wait()
            self._current_principal()  # This raises if the token is still not valid.
        self.is_authenticated = True
        self.peer.send(wire.HELLO, 0, {"version": wire.VERSION})

    async def _serve_node(self) -> None:
        while True:
            number, operation, arguments = await self._next_request()
            if operation != "announce":
                raise Unauthorized("a node's certificate is only for announcing it")
            # A node of a later release may say more.
            known = {each: arguments[each] for each in decoder_of(Announce).known & {*arguments}}
            await membership.announce(self.view, self._holder, decode(Announce, known))
            self.peer.send(wire.REPLY, number, None)
            self.view.writes.flush()

    async def _serve_join_secret(self) -> None:
        number, operation, arguments = await self._next_request()
        if operation != "enroll":
            raise Unauthorized("a join secret is only for enrolling a node")
        certificate = membership.enroll(self.view, self._holder, decode(Enroll, arguments))
        self.peer.send(wire.REPLY, number, certificate)

    async def _serve_operator(self) -> None:
        while True:
            number, operation, arguments = await self._next_request()
            if operation not in recovery.OPERATIONS:
                raise Unsupported(f"this coordinator has no operation {operation[:64]!r} for a key")
            log.info("operator's request", extra={"operation": operation})
            reply = await recovery.OPERATIONS[operation](self.view, arguments)
            self.peer.send(wire.REPLY, number, reply)
            self.view.writes.flush()

    async def _serve_calls(self) -> None:
        while self._queued_frames:
            kind, number, body = self._queued_frames.pop(0)
            self._on_frame(kind, number, body)
        self.view.writes.flush()
        while await self.peer.read(self._on_frame):
            if self.written_to.backlog or self.peer.backlog > MAX_BACKLOG_BYTES // 2:
                await self.written_to.drain()
            if self.peer.backlog > MAX_BACKLOG_BYTES:
                raise wire.ProtocolError("it goes on asking, and reads no answers")

    async def serve(self, hello_scope: trio.CancelScope) -> None:
        """Serve the connection until it ends, and close it.

        The caller runs this in `hello_scope`, whose deadline is lifted once the other end has
        been authenticated.
        """
        refusal: DSecError | None = None
        token_scope = trio.CancelScope()

        async def watch_token() -> None:
            with token_scope:
                await self._watch_token()

        try:
            await self._exchange_hellos()
            hello_scope.deadline = math.inf
            if self._holder.role == tls.NODE:
                await self._serve_node()
            elif self._holder.role == tls.JOIN_SECRET:
                await self._serve_join_secret()
            elif self._holder.role == tls.OPERATOR:
                await self._serve_operator()
            else:
                self.view.nursery.start_soon(watch_token)
                await self._serve_calls()
        except wire.ProtocolError as error:
            refusal = InvalidArgument(f"protocol error: {error}")
        except DSecError as error:
            refusal = error
        except TimeoutError:  # The network has failed, and the client may still be there.
            self._may_return = True
        except OSError:
            pass
        finally:
            token_scope.cancel()
            for route in list(self._routes.values()):
                route.on_client_lost(may_return=self._may_return)
            if refusal:
                self.peer.send(wire.ERROR, 0, error_to_wire(refusal))
            self.peer.close()
            self.view.writes.flush()
