"""Handles a sandbox's UDP: DNS queries go to the resolver, and the rest is proxied."""

import contextlib
import ipaddress
import socket
import struct
from typing import NamedTuple

import trio

from dsec.dsecd.gateway import resolver
from dsec.dsecd.gateway.containment import contained
from dsec.dsecd.gateway.sandboxes import Denied, Flow, SandboxState, SandboxTable
from dsec.dsecd.gateway.sockets import ORIGINAL_DESTINATION, Family
from dsec.isolation.network.addresses import GATEWAY, Address, with_port

_IDLE_S = 60
_MAX_QUERIES = 256
_MAX_FLOWS = 128
_IP_PKTINFO = 8


class _Path(NamedTuple):
    """The two ends of a UDP flow, as the sandbox sees them."""

    source: Address
    source_port: int
    target: Address
    port: int


def _path_of(host: str, source_port: int, ancillary: list[tuple[int, int, bytes]]) -> _Path:
    """Return a datagram's path. Its ancillary data has the original destination, as a sockaddr."""
    [sockaddr] = (
        data for level, kind, data in ancillary if (level, kind) in ORIGINAL_DESTINATION.values()
    )
    source = ipaddress.ip_address(host)
    target = ipaddress.ip_address(sockaddr[4:8] if source.version == 4 else sockaddr[8:24])
    return _Path(source, source_port, target, int.from_bytes(sockaddr[2:4]))


class Datagrams:
    """Serves the gateway's UDP socket of one address family, with a host socket for each flow."""

    def __init__(self, family: Family, sandboxes: SandboxTable, nursery: trio.Nursery) -> None:
        self._family = family
        self._sandboxes = sandboxes
        self._nursery = nursery
        self._flows: dict[_Path, tuple[socket.socket, trio.CancelScope]] = {}

    def _reply(self, path: _Path, data: bytes) -> None:
        """Send a datagram to the sandbox.

        It has to come from the address and port that the sandbox sent to, so the UDP header is
        written here, for a raw socket.
        """
        header = struct.pack(">HHHH", path.port, path.source_port, 8 + len(data), 0)
        if path.target.version == 4:
            sender = (socket.IPPROTO_IP, _IP_PKTINFO, bytes(4) + path.target.packed + bytes(4))
        else:
            sender = (socket.IPPROTO_IPV6, socket.IPV6_PKTINFO, path.target.packed + bytes(4))
        with contextlib.suppress(OSError):
            self._family.replies.sendmsg([header, data], [sender], 0, (str(path.source), 0))

    async def _resolve(self, sandbox: SandboxState, path: _Path, query: bytes) -> None:
        try:
            with contained(), sandbox.in_progress():
                if response := await resolver.answer(sandbox, query):
                    self._reply(path, response)
        finally:
            sandbox.queries -= 1

    async def _relay_replies(self, path: _Path, held: contextlib.ExitStack) -> None:
        """Pass the server's datagrams to the sandbox until the flow ends, and release `held`."""
        outer, scope = self._flows[path]
        with contained(), held, scope:
            while True:
                await trio.lowlevel.wait_readable(outer)
                with contextlib.suppress(OSError):
                    self._reply(path, outer.recv(65000))
                    scope.deadline = trio.current_time() + _IDLE_S

    def _open(self, sandbox: SandboxState, path: _Path) -> None:
        """Open a flow if there is capacity for one. Raise Denied if the rules forbid it."""

        def check() -> None:
            if not sandbox.may_reach(path.target, path.port, "udp"):
                raise Denied(f"{with_port(path.target, path.port)}/udp")

        check()
        recent = sandbox.datagram_flows
        if len(recent) >= _MAX_FLOWS:  # nothing says when a flow is over, so the idlest makes way
            oldest = next(iter(recent))
            oldest.cancel()
            del recent[oldest]
        if not self._sandboxes.admits_flow(sandbox):
            return
        with contextlib.ExitStack() as held:
            outer = held.enter_context(socket.socket(self._family.udp.family, socket.SOCK_DGRAM))
            outer.setblocking(False)
            outer.connect((str(path.target), path.port))
            scope = trio.CancelScope()
            self._flows[path] = (outer, scope)
            held.callback(self._flows.pop, path)
            held.callback(recent.pop, scope, None)
            held.enter_context(self._sandboxes.holding(sandbox, Flow(scope.cancel, check)))
            self._nursery.start_soon(self._relay_replies, path, held.pop_all())

    def _dispatch(self, sandbox: SandboxState, path: _Path, data: bytes) -> None:
        if (path.target, path.port) == (GATEWAY, 53):
            if sandbox.queries < _MAX_QUERIES:
                sandbox.queries += 1
                self._nursery.start_soon(self._resolve, sandbox, path, data)
            return
        try:
            if path not in self._flows:
                self._open(sandbox, path)
        except Denied as denial:
            sandbox.events.note("denied_connection", str(denial))
        outer, scope = self._flows.get(path, (None, None))
        if outer and scope and not scope.cancel_called:
            scope.deadline = trio.current_time() + _IDLE_S
            sandbox.datagram_flows[scope] = sandbox.datagram_flows.pop(scope, None)
            outer.send(data)

    async def serve(self) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._family.udp)
            for _ in range(64):
                try:
                    data, ancillary, _, sender = self._family.udp.recvmsg(65535, 64)
                except OSError:
                    break
                path = _path_of(sender[0], sender[1], ancillary)
                if sandbox := self._sandboxes.of(path.source):
                    with contained(), contextlib.suppress(OSError):
                        self._dispatch(sandbox, path, data)
