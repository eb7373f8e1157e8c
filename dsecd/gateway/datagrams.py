"""A sandbox's UDP: queries for the resolver, and flows that are sent anew from the host."""

import contextlib
import ipaddress
import socket
import struct
from typing import NamedTuple

import trio

from dsec.dsecd.gateway import resolver
from dsec.dsecd.gateway.containment import contained
from dsec.dsecd.gateway.sockets import ORIGINAL_DESTINATION, Family
from dsec.dsecd.gateway.tenants import Denied, Flow, Tenant, Tenants
from dsec.isolation.network.addresses import GATEWAY, Address, with_port

_IDLE_S, _MOST_QUERIES, _MOST_FLOWS = 60, 256, 128
_IP_PKTINFO = 8


class _Path(NamedTuple):
    source: Address
    source_port: int
    target: Address
    port: int


class Datagrams:
    def __init__(self, family: Family, tenants: Tenants, nursery: trio.Nursery) -> None:
        self._family, self._tenants, self._nursery = family, tenants, nursery
        self._flows: dict[_Path, tuple[socket.socket, trio.CancelScope]] = {}

    def _reply(self, path: _Path, data: bytes) -> None:
        """It has to come from where the sandbox sent to, so we write the header."""
        header = struct.pack(">HHHH", path.port, path.source_port, 8 + len(data), 0)
        if path.target.version == 4:
            sender = (socket.IPPROTO_IP, _IP_PKTINFO, bytes(4) + path.target.packed + bytes(4))
        else:
            sender = (socket.IPPROTO_IPV6, socket.IPV6_PKTINFO, path.target.packed + bytes(4))
        with contextlib.suppress(OSError):
            self._family.replies.sendmsg([header, data], [sender], 0, (str(path.source), 0))

    async def _resolve(self, tenant: Tenant, path: _Path, query: bytes) -> None:
        try:
            with contained(), tenant.in_progress():
                if response := await resolver.answer(tenant, query):
                    self._reply(path, response)
        finally:
            tenant.queries -= 1

    async def _bring_back(self, path: _Path, held: contextlib.ExitStack) -> None:
        outer, scope = self._flows[path]
        with contained(), held, scope:
            while True:
                await trio.lowlevel.wait_readable(outer)
                with contextlib.suppress(OSError):
                    self._reply(path, outer.recv(65000))
                    scope.deadline = trio.current_time() + _IDLE_S

    def _open(self, tenant: Tenant, path: _Path) -> None:
        def check() -> None:
            if not tenant.may_reach(path.target, path.port, "udp"):
                raise Denied(f"{with_port(path.target, path.port)}/udp")

        check()
        if len(recent := tenant.datagram_flows) >= _MOST_FLOWS:  # nothing says when one is over
            (oldest := next(iter(recent))).cancel()
            del recent[oldest]
        if self._tenants.has_room_for(tenant):
            with contextlib.ExitStack() as held:
                outer = held.enter_context(
                    socket.socket(self._family.udp.family, socket.SOCK_DGRAM)
                )
                outer.setblocking(False)
                outer.connect((str(path.target), path.port))
                self._flows[path] = (outer, scope := trio.CancelScope())
                held.callback(self._flows.pop, path)
                held.callback(recent.pop, scope, None)
                held.enter_context(self._tenants.holding(tenant, Flow(scope.cancel, check)))
                self._nursery.start_soon(self._bring_back, path, held.pop_all())

    def _take(self, tenant: Tenant, path: _Path, data: bytes) -> None:
        if (path.target, path.port) == (GATEWAY, 53):
            if tenant.queries < _MOST_QUERIES:
                tenant.queries += 1
                self._nursery.start_soon(self._resolve, tenant, path, data)
            return
        try:
            if path not in self._flows:
                self._open(tenant, path)
        except Denied as denial:
            tenant.events.note("denied_connection", str(denial))
        outer, scope = self._flows.get(path, (None, None))
        if outer and scope and not scope.cancel_called:
            scope.deadline = trio.current_time() + _IDLE_S
            tenant.datagram_flows[scope] = tenant.datagram_flows.pop(scope, None)
            outer.send(data)

    async def serve(self) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._family.udp)
            for _ in range(64):
                try:
                    data, notes, _, (host, source_port, *_) = self._family.udp.recvmsg(65535, 64)
                except OSError:
                    break
                [original] = (
                    note for *kind, note in notes if (*kind,) in ORIGINAL_DESTINATION.values()
                )
                source = ipaddress.ip_address(host)
                target = ipaddress.ip_address(
                    original[4:8] if source.version == 4 else original[8:24]
                )
                if tenant := self._tenants.of(source):
                    with contained(), contextlib.suppress(OSError):
                        self._take(
                            tenant,
                            _Path(source, source_port, target, int.from_bytes(original[2:4])),
                            data,
                        )
