"""Serves a connection to a named service."""

import functools
import ssl
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import h11
import httpx
import trio

from dsec.dsecd.gateway.probes import Probe
from dsec.dsecd.gateway.sandboxes import Denied, Flow, SandboxState
from dsec.dsecd.gateway.services import cargo, conda, directories, go, maven, npm, pypi, tls
from dsec.dsecd.gateway.services.exchange import Exchange, has_hung_up
from dsec.dsecd.gateway.services.file_cache import FileCache
from dsec.dsecd.gateway.services.health import Canary
from dsec.dsecd.gateway.services.upstream import Upstream
from dsec.dsecd.gateway.shared import WITH_LOCK_HOSTS, Service
from dsec.dsecd.gateway.waits import Outage, Wait, WatchedWait
from dsec.isolation.network.rules import ServiceRule
from libdsec.errors import Unavailable, Unsupported
from libdsec.http_server import HttpConnection, HttpError

_IDLE_S = 120


class _Kind(NamedTuple):
    """How one kind of service answers requests, and which package probes its upstream."""

    serve: Callable[[Upstream, Exchange], Awaitable[None]]
    canary: Canary | None = None
    has_dates: Callable[[Upstream, Wait], Awaitable[bool]] | None = None
    """For a kind of which only some upstreams give release dates, a function that finds out."""


_KINDS = {
    "pypi": _Kind(pypi.serve, pypi.CANARY, pypi.has_dates),
    "npm": _Kind(npm.serve, npm.CANARY, npm.has_dates),
    "go": _Kind(go.serve),
    "conda": _Kind(conda.serve),
    "cargo": _Kind(cargo.serve, has_dates=cargo.has_dates),
    "maven": _Kind(maven.serve, has_dates=maven.has_dates),
    "apt": _Kind(directories.serve_apt),
    "http": _Kind(directories.serve_http),
}


async def _refuse(exchange: Exchange) -> None:
    exchange.sandbox.events.note("denied_name", exchange.header("host") or exchange.service)
    await exchange.respond(403, "text/plain", b"this service is off\n")


async def _end_with(exchange: Exchange, status: int, message: str) -> None:
    """Answer with an error. Once a response has begun, only a reset can signal a failure."""
    if exchange.response.has_begun:
        raise ConnectionAbortedError
    await exchange.respond(status, "text/plain", f"{message}\n".encode())


async def _is_undefined() -> str:
    """Return the cause of failure for a service that is not defined. This is its probe."""
    return "the node no longer has it"


class Services:
    """The services that the daemon has defined, by name. They share one cache of files."""

    def __init__(self, cache_bytes: int) -> None:
        self._files = FileCache(cache_bytes)
        self._defined: dict[str, tuple[Service, Upstream]] = {}
        self._dated: set[Upstream] = set()
        self._probed: set[Upstream] = set()
        self._undefined = Probe(_is_undefined)
        tls.context_for("localhost")  # while the modules that this needs can still be read

    def _kind_of(self, name: str) -> str:
        """Return a service's kind. One that is off may not have been defined."""
        return self._defined[name][0].kind if name in self._defined else name

    def listens_on(self, name: str, port: int) -> bool:
        """Say whether a service answers on a port. Those that lock files lead to take TLS too."""
        return port == 80 or (port == 443 and self._kind_of(name) in WITH_LOCK_HOSTS)

    def define(self, name: str, service: Service) -> None:
        """Add or replace a service. Raise Unsupported if its settings cannot be used."""
        if name not in self._defined or self._defined[name][0] != service:
            try:
                upstream = Upstream(name, service, _KINDS[service.kind].canary, self._files)
                self._defined[name] = (service, upstream)
            except (ssl.SSLError, ValueError, httpx.InvalidURL, ImportError) as error:
                raise Unsupported(
                    f"the settings of the service {name} cannot be used: {error}"
                ) from None

    def probe_new_indexes(self, sandbox: SandboxState) -> None:
        """Probe each index when it is first turned on, to learn what it normally serves."""
        for name, (service, upstream) in self._defined.items():
            is_on = sandbox.rules.services.get(name)
            if is_on and _KINDS[service.kind].canary and upstream not in self._probed:
                self._probed.add(upstream)
                sandbox.start_task(upstream.healths[0].files.failure_since, time.monotonic())

    async def check_dates(self, name: str) -> None:
        """Raise Unsupported if a service's upstream gives no release dates."""
        service, upstream = self._defined[name]
        has_dates = _KINDS[service.kind].has_dates
        wait = Wait(upstream.healths[0].pages)
        try:
            if has_dates and upstream not in self._dated and not await has_dates(upstream, wait):
                raise Unsupported(
                    f"the upstream of {name} gives no dates, which released_before needs"
                )
        except (Outage, HttpError) as error:
            raise Unavailable(f"the upstream of {name} failed: {error}") from None
        self._dated.add(upstream)

    def _new_wait(self, sandbox: SandboxState, name: str, stream: trio.SocketStream) -> WatchedWait:
        defined = self._defined.get(name)
        return WatchedWait(
            defined[1].healths[0].pages if defined else self._undefined,
            sandbox=sandbox,
            part="upstream",
            server=f"the upstream of {name}",
            has_given_up=functools.partial(has_hung_up, stream),
        )

    async def _serve_request(self, exchange: Exchange) -> None:
        if exchange.service not in self._defined:
            raise Outage(await _is_undefined())
        service, upstream = self._defined[exchange.service]
        try:
            await _KINDS[service.kind].serve(upstream, exchange)
        except HttpError as refusal:
            await _end_with(exchange, refusal.status, refusal.message)
        except httpx.InvalidURL:
            await _end_with(exchange, 400, "that path is not served")

    async def _answer(self, exchange: Exchange) -> None:
        request = exchange.request
        if request.method not in (b"GET", b"HEAD") or not request.target.isascii():
            await _end_with(exchange, 405, "only GET and HEAD are served")
            return
        try:
            with exchange.wait.watching():
                await self._serve_request(exchange)
        except Outage:
            await _end_with(exchange, 502, "the upstream has failed")

    async def serve(
        self,
        sandbox: SandboxState,
        flow: Flow,
        name: str,
        inner: trio.socket.SocketType,
        first: bytes,
        *,
        tls_host: str | None,
    ) -> None:
        """Answer the requests of one connection to `name`, of which `first` has been read.

        If the connection has TLS, `tls_host` is the host that the sandbox has dialled.
        """
        socket_stream = trio.SocketStream(inner)
        stream = tls.accept(socket_stream, first, tls_host) if tls_host else socket_stream
        rules = {name: sandbox.rules.services.get(name)}

        def check() -> None:
            if any(sandbox.rules.services.get(each) != rule for each, rule in rules.items()):
                raise Denied(name)

        async def receive() -> bytes | bytearray:
            with trio.fail_after(_IDLE_S):
                return await stream.receive_some()

        flow.check = check
        if tls_host and not rules[name]:  # It may never get as far as a request.
            sandbox.events.note("denied_name", tls_host)
        connection = HttpConnection(receive, b"" if tls_host else first)
        while request := await connection.read_head():
            await connection.discard_body()
            if request.method == b"CONNECT" and self._kind_of(name) == "cargo" and not tls_host:
                host = await cargo.open_tunnel(sandbox, request, stream, is_on=bool(rules[name]))
                await self.serve(sandbox, flow, name, inner, b"", tls_host=host)
                return
            chosen = self._service_for(sandbox, name, request)
            rule = rules.setdefault(chosen, sandbox.rules.services.get(chosen))
            exchange = Exchange(
                sandbox=sandbox,
                service=chosen,
                rule=rule or ServiceRule(),
                connection=connection,
                socket_stream=socket_stream,
                stream=stream,
                wait=self._new_wait(sandbox, chosen, socket_stream),
            )
            if rule:
                await self._answer(exchange)
            else:
                await _refuse(exchange)
            if not connection.keep_alive():
                return

    def _service_for(self, sandbox: SandboxState, dialled: str, request: h11.Request) -> str:
        """Return the service that a request is for. One mirror's host may be that of several."""
        url = (dict(request.headers).get(b"host", b"") + request.target).decode("latin-1")
        found = dialled
        longest = 0
        for name, rule in sandbox.rules.services.items():
            is_by_host = self._kind_of(name) in (*WITH_LOCK_HOSTS, "apt")
            if not (rule and is_by_host and name in self._defined):
                continue
            for each in self._defined[name][1].urls:
                start = each.host + each.path.removesuffix("simple/")
                if url.startswith(start) and len(start) > longest:
                    found, longest = name, len(start)
        return found
