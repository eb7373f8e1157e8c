"""Proxies a sandbox's TCP connection, if its rules allow it.

The gateway accepts the sandbox's connection, which is called `inner`, and opens another from the
host to the server, which is called `outer`.
"""

import contextlib
import errno
import ipaddress
import socket
import struct
import time

import h11
import trio
from trio.socket import SocketType

from dsec.dsecd.gateway import preambles, pumps, readiness, relay
from dsec.dsecd.gateway.preambles import Malformed, Preamble
from dsec.dsecd.gateway.sandboxes import Denied, Flow, SandboxState, SandboxTable
from dsec.dsecd.gateway.services.serving import Services
from dsec.dsecd.gateway.upstream_proxy import Proxy, ProxyFailure
from dsec.isolation.network.addresses import NAMES, Address, with_port
from dsec.isolation.network.rules import NAME, Rule

_WEB_PREAMBLE_TIMEOUT_S = 60
_OTHER_PREAMBLE_TIMEOUT_S = 5
_CONNECT_TIMEOUT_S = 10
_WEB_PORTS = (80, 443)
_BROKEN = (
    OSError,
    trio.BrokenResourceError,
    trio.ClosedResourceError,
    trio.TooSlowError,
    h11.ProtocolError,
)


def _reset(connection: SocketType) -> None:
    """Close a connection with a TCP reset."""
    pumps.stop(connection)
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def _set_tcp_options(connection: SocketType) -> None:
    """Turn off Nagle's algorithm, and turn on keepalives, which find a peer that has vanished."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 120)


class _Connection:
    """One TCP connection of a sandbox's, from its accept to its end."""

    def __init__(self, sandbox: SandboxState, inner: SocketType, services: Services) -> None:
        self._sandbox = sandbox
        self._inner = inner
        self._services = services
        host, self._port = inner.getsockname()[:2]
        self._dialled = ipaddress.ip_address(host)
        self._name = sandbox.names.get(self._dialled)
        self._address = None if self._dialled in NAMES else self._dialled
        self._preamble: Preamble | None = None
        self._checks_preamble = True
        self._outer: SocketType | None = None
        self._origin = b""
        """If the request is put to a proxy, what goes before its path."""
        self.scope = trio.CancelScope()
        self.flow = Flow(self.cut, self._check)

    def cut(self) -> None:
        self.scope.cancel()
        for each in filter(None, (self._inner, self._outer)):
            _reset(each)

    def denial(self, name: str | None = None) -> Denied:
        return Denied(with_port(name or self._name or self._dialled, self._port))

    def _name_rule(self) -> Rule | None:
        """Return the rule on the name that the sandbox has dialled, if there is one."""
        return self._sandbox.rule_on(self._name, self._port) if self._name else None

    def _may_reach(self, address: Address) -> bool:
        return self._sandbox.may_reach(address, self._port, "tcp", self._name_rule())

    def _is_strict(self) -> bool:
        """Say whether the preamble must name a host, which only TLS and HTTP do.

        A rule on a name lets other protocols through only if it gives a port that is not the web's.
        """
        rule = self._name_rule()
        return rule is not None and (not rule.has_port or self._port in _WEB_PORTS)

    def _check(self) -> None:
        """Raise Denied unless the present rules allow all that is known of the connection."""
        rule = self._name_rule()
        if rule and not rule.allows:
            raise self.denial()
        if self._address and not self._may_reach(self._address):
            raise self.denial()
        if self._outer and not self._address and not self._proxy_for_name():
            raise self.denial()  # only the proxy knows the address, and the new rules need it
        if not self._checks_preamble and (rule or self._sandbox.denies_names):
            raise self.denial()  # new rules depend on a preamble that has passed unread
        if self._preamble is None:
            return
        if self._preamble.name is not None:
            self._check_requested_name(self._preamble.name, is_by_name=rule is not None)
        elif self._is_strict():
            raise self.denial()

    def _check_requested_name(self, name: str, *, is_by_name: bool) -> None:
        """Raise Denied unless the preamble may ask for `name`.

        `is_by_name` says that a rule on a name has let the connection through. The requested name
        then needs a rule too, since one server may host many names.
        """
        rule = self._sandbox.rule_on(name, self._port)
        if rule and not rule.allows:
            raise self.denial(name)
        if is_by_name and not (rule and NAME.fullmatch(name)):
            raise self.denial(name)

    async def _read_preamble(self, *, is_strict: bool) -> Preamble:
        self._preamble = preamble = await preambles.read(self._inner, is_strict=is_strict)
        if is_strict and not preamble.data:
            raise ConnectionAbortedError  # the client has closed without sending anything
        return preamble

    async def _await_preamble(self) -> Preamble:
        is_web = self._port in _WEB_PORTS
        timeout_s = _WEB_PREAMBLE_TIMEOUT_S if is_web else _OTHER_PREAMBLE_TIMEOUT_S
        with trio.move_on_after(timeout_s):
            return await self._read_preamble(is_strict=True)
        if is_web:
            raise ConnectionAbortedError  # a browser opens spare connections, so record no event
        raise self.denial()  # its protocol has the server speak first, and cannot be checked

    async def _go_by_address_if_open(self) -> None:
        """Treat the connection as one to an address, if the rules allow that address by itself.

        Otherwise a rule that names a host would narrow what `*` allows.
        """
        sandbox = self._sandbox
        resolve = sandbox.resolve_if_possible if self._proxy_for_name() else sandbox.resolve
        found = await resolve(self._name or "")
        for address in filter(sandbox.has_way_to, found):
            if sandbox.may_reach(address, self._port, "tcp"):
                self._name = None
                self._address = address
                return

    def _proxy_for_name(self) -> Proxy | None:
        """Return the proxy that is to be given the dialled name, if there is one."""
        rules = self._sandbox.rules
        rule = self._name_rule()
        if self._address or not self._name or not (rule or rules.opens_port_everywhere(self._port)):
            return None
        return self._sandbox.proxies.for_name(self._name, self._port, rule, rules)

    def _is_left_to_the_proxy(self, address: Address) -> bool:
        """Say whether the proxy may be given a name that the host finds at this address."""
        sandbox = self._sandbox
        is_outside = not (sandbox.proxies.is_bypassed_for(address) or sandbox.host.is_own(address))
        return is_outside and self._may_reach(address)

    async def _connect_by_name(self, proxy: Proxy, name: str) -> SocketType:
        self._outer = outer = await proxy.connect()
        self._check()  # The rules may have changed meanwhile.
        _set_tcp_options(outer)
        request = self._preamble.request if self._preamble else None
        is_plain = request and request.target[:1] == b"/" and not relay.is_upgrade_request(request)
        # Most proxies open no tunnel to port 80. But a proxy's own answer to a request can quote
        # that request, and so would show the sandbox the node's login.
        if is_plain and not proxy.headers:
            self._origin = f"http://{with_port(name, self._port)}".encode()
        else:
            await proxy.open_tunnel(outer, name, self._port)
        return outer

    async def _connect_to(self, address: Address) -> SocketType:
        sandbox = self._sandbox
        self._address = address
        proxy = sandbox.proxies.for_address(address, self._port, self._name)
        if proxy and not sandbox.host.is_own(address):
            self._outer = outer = await proxy.connect()
            await proxy.open_tunnel(outer, address, self._port)
        else:
            family = socket.AF_INET if address.version == 4 else socket.AF_INET6
            self._outer = outer = trio.socket.socket(family)
            with trio.fail_after(_CONNECT_TIMEOUT_S):
                await outer.connect((str(address), self._port))
        _set_tcp_options(outer)
        return outer

    async def _connect(self) -> SocketType:
        """Connect from the host to the first allowed address that answers."""
        if self._address:
            candidates = [self._address]
        else:
            assert self._name
            if not (self._name_rule() or self._sandbox.rules.opens_everywhere):
                raise self.denial()
            if proxy := self._proxy_for_name():
                candidates = await self._sandbox.resolve_if_possible(self._name)
                if all(map(self._is_left_to_the_proxy, candidates)):
                    return await self._connect_by_name(proxy, self._name)
            else:
                candidates = await self._sandbox.resolve(self._name)
        failure: Exception = self.denial() if candidates else ConnectionAbortedError()
        for address in filter(self._may_reach, candidates):
            try:
                return await self._connect_to(address)
            except (OSError, trio.TooSlowError) as error:
                failure = error
                if self._outer:
                    self._outer.close()
        raise failure

    async def _relay_unchecked(self, outer: SocketType) -> None:
        """Relay a connection whose preamble has not been read.

        The server may be the first to speak. If the client is, any name that it asks for is
        checked.
        """
        inner = self._inner
        spoken = trio.Event()

        async def note(connection: SocketType) -> None:
            await readiness.wait_readable(connection)
            spoken.set()

        async with trio.open_nursery() as nursery:
            for each in (inner, outer):
                nursery.start_soon(note, each)
            await spoken.wait()
            nursery.cancel_scope.cancel()
        if readiness.is_readable(inner):
            await self._read_preamble(is_strict=False)
            self._check()
        await self._relay(outer)

    async def _relay(self, outer: SocketType) -> None:
        inner = self._inner
        preamble = self._preamble
        if preamble and preamble.request:
            await relay.one_request(inner, outer, preamble, self._origin)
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
        service = self._sandbox.service_of(self._name) if self._name else None
        if service and self._services.listens_on(service, self._port):
            first = self._preamble.data if self._preamble else b""
            tls_host = None if self._port == 80 else self._name
            await self._services.serve(
                self._sandbox, self.flow, service, self._inner, first, tls_host=tls_host
            )
            return
        self._check()
        is_for_the_proxy = self._port in _WEB_PORTS and self._proxy_for_name()
        if self._is_strict() and self._sandbox.rules.opens_everywhere and not is_for_the_proxy:
            await self._go_by_address_if_open()
        if self._is_strict() and not self._preamble:
            await self._await_preamble()
            self._check()
        try:
            outer = await self._connect()
        except ProxyFailure as failure:
            if cause := await failure.proxy.probe.failure_since(time.monotonic()):
                self._sandbox.note_outage("upstream", cause)
            raise ConnectionAbortedError from None
        self._checks_preamble = bool(self._name) or self._sandbox.denies_names
        if self._checks_preamble and not self._preamble:
            await self._relay_unchecked(outer)
        else:
            await self._relay(outer)
        outer.close()


async def serve(
    sandboxes: SandboxTable, services: Services, inner: SocketType, source: Address
) -> None:
    """Serve an accepted connection to its end, and record an event if it is denied."""
    sandbox = sandboxes.of(source)
    if not (sandbox and sandboxes.admits_flow(sandbox)):
        _reset(inner)
        return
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
