"""Takes sandboxes' TCP connections through the HTTP proxy that the node has to use, if it has one.

A proxy that is given a name looks it up itself, and the node cannot see where that leads. So it is
given only the names that a rule spells out. For any other, it gets a checked address.
"""

import base64
import contextlib
import ipaddress
import re
import urllib.parse
import urllib.request

import trio
from trio.socket import SocketType

from dsec.dsecd.gateway import probes
from dsec.isolation.network.addresses import Address, with_port
from dsec.isolation.network.rules import Rule, Rules, is_public

_TIMEOUT_S = 30
_MAX_HEAD_BYTES = 16 << 10
_LOGIN_REFUSED = 407
_PROBED_NAME = "probe.invalid"
_WEB_PORTS = (80, 443)


class ProxyFailure(Exception):
    """The proxy itself seems to have failed. Only its probe can tell."""

    def __init__(self, cause: str, proxy: "Proxy") -> None:
        super().__init__(cause)
        self.proxy = proxy


class Proxy:
    """One HTTP proxy. `headers` has the one that logs in to it, if it needs one."""

    def __init__(self, host: str, port: int, headers: list[bytes]) -> None:
        self.host = host
        self.headers = headers
        self.probe = probes.Probe(self._check)
        self._port = port

    async def _check(self) -> str | None:
        async def ask() -> str | None:
            try:
                with await self.connect() as outer:
                    await self.open_tunnel(outer, _PROBED_NAME, 443)
            except ProxyFailure as failure:
                return str(failure)
            except (OSError, trio.BrokenResourceError):
                pass  # A proxy that works cannot find that name.
            return None

        return await probes.with_timeout(ask, f"the proxy {self.host} does not answer")

    async def connect(self) -> SocketType:
        try:
            with trio.fail_after(_TIMEOUT_S):
                return (await trio.open_tcp_stream(self.host, self._port)).socket
        except (OSError, trio.TooSlowError):
            raise ProxyFailure(f"the proxy {self.host} cannot be reached", self) from None

    async def open_tunnel(self, outer: SocketType, host: str | Address, port: int) -> None:
        """Have a connection to the proxy lead on to a server, or raise OSError if it refuses."""
        target = with_port(host, port).encode()
        lines = [b"CONNECT %s HTTP/1.1" % target, b"Host: %s" % target, *self.headers, b"", b""]
        head = b""
        with trio.fail_after(_TIMEOUT_S):
            await trio.SocketStream(outer).send_all(b"\r\n".join(lines))
            while not head.endswith(b"\r\n\r\n"):  # What follows is the server's, and must stay.
                if len(head) > _MAX_HEAD_BYTES or not (byte := await outer.recv(1)):
                    raise ConnectionAbortedError
                head += byte
        status = re.match(rb"HTTP/1\.[01] (\d{3})", head)
        if status and int(status[1]) == _LOGIN_REFUSED:
            raise ProxyFailure(f"the proxy {self.host} refuses the node's login", self)
        if not (status and status[1].startswith(b"2")):
            raise ConnectionRefusedError


def _parse(url: str | None) -> Proxy | None:
    """Return the proxy at a URL, unless there is none or it does not speak plain HTTP."""
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(url if not url or "://" in url else f"http://{url}")
        if url and parts.scheme == "http" and isinstance(parts.hostname, str):
            headers = []
            if isinstance(parts.username, str):
                login = urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
                headers.append(b"Proxy-Authorization: Basic " + base64.b64encode(login))
            return Proxy(parts.hostname, parts.port or 80, headers)
    return None


class Proxies:
    """Chooses the proxy for a connection, by the process's environment.

    With `resolves_names`, the operator trusts the proxy to keep any name from leading inside.
    With `takes_all_ports` it is for all TCP, and otherwise only for the web, as a host's own is.
    """

    def __init__(self, *, resolves_names: bool, takes_all_ports: bool) -> None:
        self._takes_all_ports = takes_all_ports
        self._resolves_names = resolves_names
        self._settings = urllib.request.getproxies_environment()
        self._for_http = _parse(self._settings.get("http"))
        self._for_the_rest = _parse(self._settings.get("https"))
        self._bypassed_ranges = []
        for each in self._settings.get("no", "").split(","):
            with contextlib.suppress(ValueError):
                self._bypassed_ranges.append(ipaddress.ip_network(each.strip(), strict=False))

    def _for_host(self, host: str, port: int) -> Proxy | None:
        if not self._takes_all_ports and port not in _WEB_PORTS:
            return None
        proxy = self._for_http if port == 80 else self._for_the_rest
        bypass = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
        return None if proxy is None or bypass(host, self._settings) else proxy

    def for_name(self, name: str, port: int, rule: Rule | None, rules: Rules) -> Proxy | None:
        """Return the proxy that is to look up an allowed name itself. `rule` is the one on it."""
        is_local = "." not in name or name.endswith(".localhost")
        is_trusted = self._resolves_names or (rule is not None and rule.is_exact)
        if is_local or not is_trusted or rules.denies_addresses:
            return None
        return self._for_host(name, port)

    def for_address(self, address: Address, port: int, name: str | None) -> Proxy | None:
        """Return the proxy for an allowed address, to which `name` may have led."""
        # Most proxies open no tunnel to port 80, and a request for an address would lose its Host.
        if self.is_bypassed_for(address) or (port == 80 and not self._takes_all_ports):
            return None
        return self._for_host(name or str(address), port)

    def is_bypassed_for(self, address: Address) -> bool:
        return not is_public(address) or any(address in each for each in self._bypassed_ranges)
