"""Serves a connection to a named service."""

import ssl
from collections.abc import Awaitable, Callable

import h11
import httpx
import trio

from dsec.dsecd.gateway.services import folders, npm, pypi
from dsec.dsecd.gateway.services.exchange import Exchange, Refused
from dsec.dsecd.gateway.services.upstream import Outage, Upstream
from dsec.dsecd.gateway.shared import Service
from dsec.dsecd.gateway.tenants import Denied, Flow, Tenant
from dsec.isolation.network.rules import ServiceRule
from libdsec.errors import Unavailable, Unsupported

_IDLE_S = 120
_KINDS: dict[str, tuple[Callable[[Upstream, Exchange], Awaitable[None]], str]] = {
    "pypi": (pypi.serve, pypi.CANARY),
    "npm": (npm.serve, npm.CANARY),
    "apt": (folders.serve_apt, ""),
    "http": (folders.serve_http, ""),
}


async def _refuse(exchange: Exchange) -> None:
    exchange.tenant.events.note("denied_name", exchange.header("host") or exchange.service)
    await exchange.respond(403, "text/plain", b"this service is off\n")


class Services:
    def __init__(self) -> None:
        self._defined: dict[str, tuple[Service, Upstream]] = {}
        self._dated: set[Upstream] = set()

    def define(self, name: str, service: Service) -> None:
        if name not in self._defined or self._defined[name][0] != service:
            try:
                self._defined[name] = (service, Upstream(service, _KINDS[service.kind][1]))
            except (ssl.SSLError, ValueError, httpx.InvalidURL, ImportError) as error:
                raise Unsupported(
                    f"the settings of the service {name} cannot be used: {error}"
                ) from None

    async def check_dates(self, name: str) -> None:
        service, upstream = self._defined[name]
        try:
            if upstream not in self._dated and not await (
                pypi if service.kind == "pypi" else npm
            ).has_dates(upstream):
                raise Unsupported(
                    f"the upstream of {name} gives no dates, which released_before needs"
                )
        except (Outage, Refused) as error:
            raise Unavailable(f"the upstream of {name} failed: {error}") from None
        self._dated.add(upstream)

    async def _answer(self, exchange: Exchange) -> None:
        try:
            if (
                exchange.request.method not in (b"GET", b"HEAD")
                or not exchange.request.target.isascii()
            ):
                raise Refused(405, "only GET and HEAD are served")
            if exchange.service not in self._defined:
                raise Outage("the node no longer has it")
            service, upstream = self._defined[exchange.service]
            return await _KINDS[service.kind][0](upstream, exchange)
        except Outage as outage:
            exchange.tenant.note_outage(f"the upstream of {exchange.service} failed: {outage}")
            status, message = 502, "the upstream has failed"
        except Refused as refusal:
            status, message = refusal.status, refusal.message
        except httpx.InvalidURL:
            status, message = 400, "that path is not served"
        if exchange.parser.our_state is not h11.SEND_RESPONSE:
            raise ConnectionAbortedError
        return await exchange.respond(status, "text/plain", f"{message}\n".encode())

    async def serve(
        self, tenant: Tenant, flow: Flow, name: str, inner: trio.socket.SocketType, first: bytes
    ) -> None:
        def check() -> None:
            if tenant.rules.services.get(name) != rule:
                raise Denied(name)

        rule, flow.check = tenant.rules.services.get(name), check
        stream, parser = trio.SocketStream(inner), h11.Connection(h11.SERVER)
        if first:
            parser.receive_data(first)
        request = None
        while not isinstance(event := parser.next_event(), h11.ConnectionClosed):
            if event is h11.NEED_DATA:
                with trio.fail_after(_IDLE_S):
                    parser.receive_data(await stream.receive_some())
            elif isinstance(event, h11.Request):
                request = event
            elif isinstance(event, h11.EndOfMessage) and request:
                exchange = Exchange(tenant, name, rule or ServiceRule(), request, parser, stream)
                await (self._answer(exchange) if rule else _refuse(exchange))
                if parser.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
                    return
                parser.start_next_cycle()
