"""Decides on a sandbox's TCP connection, and makes it anew from the host."""

import contextlib
import errno
import ipaddress
import socket
import struct

import h11
import trio
from trio.socket import SocketType

from dsec.dsecd.gateway import preambles, relay
from dsec.dsecd.gateway.preambles import Malformed, Preamble
from dsec.dsecd.gateway.sandboxes import Denied, Flow, SandboxState, SandboxTable
from dsec.dsecd.gateway.services.serving import Services
from dsec.isolation.network.addresses import NAMES, Address, with_port
from dsec.isolation.network.rules import NAME

_PREAMBLE_TIMEOUT_S, _OTHER_PORTS_TIMEOUT_S, _CONNECT_TIMEOUT_S = 60, 5, 10
_WEB_PORTS = (80, 443)
_BROKEN = (
    *(OSError, trio.BrokenResourceError, trio.ClosedResourceError, trio.TooSlowError),
    h11.ProtocolError,
)


def _reset(connection: SocketType) -> None:
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def _set_tcp_options(connection: SocketType) -> None:
    """A peer that has vanished, as a sandbox does, is found out by the probes."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 120)


class _Connection:
    def __init__(self, sandbox: SandboxState, inner: SocketType, services: Services) -> None:
        self._sandbox, self._inner, self._services = sandbox, inner, services
        host, self._port = inner.getsockname()[:2]
        self._dialled = ipaddress.ip_address(host)
        self._name = sandbox.names.get(self._dialled)
        self._address = None if self._dialled in NAMES else self._dialled
        self._preamble: Preamble | None = None
        self._checks_preamble = True
        self._outer: SocketType | None = None
        self.scope = trio.CancelScope()
        self.flow = Flow(self.cut, self._check)

    def cut(self) -> None:
        self.scope.cancel()
        for each in filter(None, (self._inner, self._outer)):
            _reset(each)

    def denial(self, name: str | None = None) -> Denied:
        return Denied(with_port(name or self._name or self._dialled, self._port))

    def _may_reach(self, address: Address) -> bool:
        by = self._sandbox.rule_on(self._name, self._port) if self._name else None
        return self._sandbox.may_reach(address, self._port, "tcp", by)

    def _is_strict(self) -> bool:
        """Only a rule that names another port lets through what cannot be checked."""
        by = self._sandbox.rule_on(self._name, self._port) if self._name else None
        return by is not None and (not by.has_port or self._port in _WEB_PORTS)

    def _check(self) -> None:
        sandbox, preamble = self._sandbox, self._preamble
        by = sandbox.rule_on(self._name, self._port) if self._name else None
        if (by and not by.allows) or (self._address and not self._may_reach(self._address)):
            raise self.denial()
        if not self._checks_preamble and (by or sandbox.denies_names):
            raise self.denial()
        if preamble and preamble.name is not None:
            asked = sandbox.rule_on(preamble.name, self._port)
            if (not asked.allows) if asked else by:
                raise self.denial(preamble.name)
            if by and not NAME.fullmatch(preamble.name):
                raise self.denial(preamble.name)
        elif preamble and self._is_strict():
            raise self.denial()

    async def _read_preamble(self, *, is_strict: bool) -> Preamble:
        self._preamble = preamble = await preambles.read(self._inner, is_strict=is_strict)
        if is_strict and not preamble.data:
            raise ConnectionAbortedError  # it has closed with nothing said
        return preamble

    async def _await_preamble(self) -> Preamble:
        is_web = self._port in _WEB_PORTS
        with trio.move_on_after(_PREAMBLE_TIMEOUT_S if is_web else _OTHER_PORTS_TIMEOUT_S):
            return await self._read_preamble(is_strict=True)
        # A browser opens spare connections. Elsewhere, it waits for the server to speak first.
        raise ConnectionAbortedError() if is_web else self.denial()

    async def _go_by_address_if_open(self) -> None:
        """Naming a host must not narrow what `*` gives."""
        sandbox = self._sandbox
        found = await sandbox.resolve(self._name or "")
        for address in filter(sandbox.host.has_route, found):
            if sandbox.may_reach(address, self._port, "tcp"):
                self._name, self._address = None, address
                return

    async def _connect(self) -> SocketType:
        if self._address:
            candidates = [self._address]
        else:
            assert self._name
            if not (
                self._sandbox.rule_on(self._name, self._port)
                or self._sandbox.rules.opens_everywhere
            ):
                raise self.denial()
            candidates = await self._sandbox.resolve(self._name)
        failure: Exception = self.denial() if candidates else ConnectionAbortedError()
        for address in filter(self._may_reach, candidates):
            self._address = address
            self._outer = outer = trio.socket.socket(
                socket.AF_INET if address.version == 4 else socket.AF_INET6
            )
            try:
                with trio.fail_after(_CONNECT_TIMEOUT_S):
                    await outer.connect((str(address), self._port))
                _set_tcp_options(outer)
                return outer
            except (OSError, trio.TooSlowError) as error:
                failure = error
                outer.close()
        raise failure

    async def _relay_unchecked(self, outer: SocketType) -> None:
        """The server may be the first to speak. If the client is, and gives a name, that counts."""
        inner, spoken = self._inner, trio.Event()

        async def note(connection: SocketType) -> None:
            await trio.lowlevel.wait_readable(connection)
            spoken.set()

        async with trio.open_nursery() as nursery:
            for each in (inner, outer):
                nursery.start_soon(note, each)
            await spoken.wait()
            nursery.cancel_scope.cancel()
        if inner.is_readable():
            await self._read_preamble(is_strict=False)
            self._check()
        await self._relay(outer)

    async def _relay(self, outer: SocketType) -> None:
        inner, preamble = self._inner, self._preamble
        if preamble and preamble.request:
            await relay.one_request(inner, outer, preamble)
        else:
            first = preamble.data if preamble else b""
            await relay.both(
                lambda: relay.pump(inner, outer, first), lambda: relay.pump(outer, inner)
            )

    async def serve(self) -> None:
        _set_tcp_options(self._inner)
        if not (self._address or self._name):  # an earlier gateway gave the address
            name = (await self._await_preamble()).name
            if not (name and NAME.fullmatch(name)):
                raise self.denial(name)
            self._name = name
        if self._name and self._port == 80 and (service := self._sandbox.service_of(self._name)):
            first = self._preamble.data if self._preamble else b""
            return await self._services.serve(self._sandbox, self.flow, service, self._inner, first)
        self._check()
        if self._is_strict() and self._sandbox.rules.opens_everywhere:
            await self._go_by_address_if_open()
        if self._is_strict() and not self._preamble:
            await self._await_preamble()
            self._check()
        outer = await self._connect()
        self._checks_preamble = bool(self._name) or self._sandbox.denies_names
        is_unread = self._checks_preamble and not self._preamble
        await (self._relay_unchecked if is_unread else self._relay)(outer)
        return outer.close()


async def serve(
    sandboxes: SandboxTable, services: Services, inner: SocketType, source: Address
) -> None:
    sandbox = sandboxes.of(source)
    if not (sandbox and sandboxes.admits_flow(sandbox)):
        return _reset(inner)
    connection = _Connection(sandbox, inner, services)
    try:
        with sandboxes.holding(sandbox, connection.flow), connection.scope:
            await connection.serve()
            inner.close()
    except* Denied as denials:
        sandbox.events.note("denied_connection", str(denials.exceptions[0]))
    except* Malformed:
        sandbox.events.note("denied_connection", str(connection.denial()))
    except* _BROKEN as errors:
        if errors.subgroup(lambda each: getattr(each, "errno", 0) in (errno.EMFILE, errno.ENFILE)):
            sandbox.note_outage("gateway", "the gateway is out of descriptors")
    finally:
        connection.cut()
    return None
