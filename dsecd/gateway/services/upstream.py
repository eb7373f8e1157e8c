"""Requests to a service's upstream, and telling its outage from a request that it dislikes.

An outage earns the sandbox's command a retry. So where the sandbox chose the URL, a failure counts
only if a request that it had no hand in fails too.
"""

import base64
import contextlib
import ssl
from collections import OrderedDict
from collections.abc import AsyncIterator
from typing import NamedTuple

import httpx
import trio

from dsec.dsecd.gateway.services.exchange import Exchange, Refused
from dsec.dsecd.gateway.shared import Service

_PATIENCE_S, _CANARY_PATIENCE_S = (10, 30, 120), 5
_MAX_DOCUMENT_BYTES, _CACHE_BYTES, _CACHE_LIFE_S = 128 << 20, 256 << 20, 60
_PASSED_UP = ("range", "if-range", "if-modified-since", "if-none-match", "accept")
_PASSED_DOWN = (
    *("content-type", "content-length", "content-range", "content-encoding", "accept-ranges"),
    *("last-modified", "etag"),
)
_TLS = ssl.create_default_context()  # while the host's certificates can still be read


class Outage(Exception):
    pass


class Document(NamedTuple):
    url: httpx.URL
    content_type: str
    body: bytes
    fetched_at: float


class Upstream:
    """`canary` is a path below the first upstream. A refusal of it counts, unless it is empty."""

    def __init__(self, service: Service, canary: str) -> None:
        given = [httpx.URL(each.rstrip("/") + "/") for each in service.upstreams]
        self.urls = [each.copy_with(userinfo=b"") for each in given]
        self._logins = {
            (each.scheme, each.netloc): (
                f"Bearer {service.token}"
                if service.token
                else "Basic "
                + base64.b64encode(f"{each.username}:{each.password}".encode()).decode()
            )
            for each in given
            if service.token or each.username
        }
        self._canary, self._refusals = canary, (401, 403) if canary else ()
        tls = (
            ssl.create_default_context(cadata=service.certificates)
            if service.certificates
            else _TLS
        )
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=32)
        self._client = httpx.AsyncClient(verify=tls, proxy=service.proxy, limits=limits)
        self._documents: OrderedDict[tuple[str, str], Document] = OrderedDict()
        self._cached_bytes = 0

    async def _send(
        self, method: str, url: httpx.URL, headers: dict[str, str], patience_s: float
    ) -> httpx.Response:
        """The request is our own, so that no cookie passes from one sandbox to another."""
        login = self._logins.get((url.scheme, url.netloc))
        headers = {"user-agent": "dsec"} | headers | ({"authorization": login} if login else {})
        timeout = {"timeout": httpx.Timeout(patience_s).as_dict()}
        request = httpx.Request(method, url, headers=headers, extensions=timeout)
        return await self._client.send(request, stream=True, follow_redirects=True)

    async def _is_down(self, like: httpx.URL) -> bool:
        base = next((each for each in self.urls if str(like).startswith(str(each))), self.urls[0])
        with contextlib.suppress(httpx.HTTPError):
            response = await self._send("GET", base.join(self._canary), {}, _CANARY_PATIENCE_S)
            await response.aclose()
            return response.status_code >= 500 or response.status_code in (429, *self._refusals)
        return True

    @contextlib.asynccontextmanager
    async def _open(
        self, method: str, url: httpx.URL, headers: dict[str, str], *, is_known: bool
    ) -> AsyncIterator[httpx.Response]:
        """`is_known` says that the upstream itself has offered the URL, or has served it."""
        cause = ""
        for number, patience_s in enumerate(_PATIENCE_S):
            await trio.sleep(number * 0.2)
            try:
                response = await self._send(method, url, headers, patience_s)
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                cause = f"{url.host}: {str(error) or type(error).__name__}"
                if isinstance(error, httpx.TimeoutException) and await self._is_down(url):
                    raise Outage(cause) from None
                continue
            try:
                cause, status = f"{url.host} answered {response.status_code}", response.status_code
                if status in self._refusals and await self._is_down(url):
                    raise Outage(cause)
                if status < 500 and status not in (408, 429):
                    yield response
                    return
            finally:
                with trio.CancelScope(shield=True):
                    await response.aclose()
        if is_known or await self._is_down(url):
            raise Outage(cause)
        raise Refused(502, cause)

    async def _read(self, url: httpx.URL, accept: str, is_known: bool) -> Document | None:
        headers = {"accept": accept, "accept-encoding": "gzip"}
        async with self._open("GET", url, headers, is_known=is_known) as response:
            if response.status_code != 200:
                return None
            body = bytearray()
            async for piece in response.aiter_bytes():
                body += piece
                if len(body) > _MAX_DOCUMENT_BYTES:
                    raise Refused(502, f"the index is over {_MAX_DOCUMENT_BYTES >> 20} MiB")
            content_type = response.headers.get("content-type", "")
            return Document(response.url, content_type, bytes(body), trio.current_time())

    async def document(self, path: str, accept: str) -> Document | None:
        known = self._documents.get(key := (path, accept))
        if known and trio.current_time() < known.fetched_at + _CACHE_LIFE_S:
            return known
        try:
            found = await self._read(url := self.urls[0].join(f"./{path}"), accept, bool(known))
        except httpx.HTTPError:
            try:
                found = await self._read(url, accept, True)
            except httpx.HTTPError as error:
                raise Outage(f"{url.host} broke off: {error!r}") from None
        if found:
            if earlier := self._documents.pop(key, None):
                self._cached_bytes -= len(earlier.body) + 1024
            self._documents[key] = found
            self._cached_bytes += len(found.body) + 1024
            while self._cached_bytes > _CACHE_BYTES:
                self._cached_bytes -= len(self._documents.popitem(last=False)[1].body) + 1024
        return found

    async def relay(self, exchange: Exchange, url: httpx.URL, *, is_known: bool) -> None:
        """A sandbox that reads slowly can make the upstream hang up, so we then ask again."""
        headers = {name: value for name in _PASSED_UP if (value := exchange.header(name))}
        if not all(each.isascii() and len(each) < 1024 for each in headers.values()):
            raise Refused(400, "a header is too long, or not ASCII")
        if is_known and headers.keys() - {"accept"}:
            is_known = False
        headers |= {"accept-encoding": "identity"} | ({"accept": "*/*"} if is_known else {})
        method, first, sent, failures = exchange.request.method.decode(), None, 0, 0
        while True:
            before, seen = sent, 0
            try:
                async with self._open(method, url, headers, is_known=is_known) as response:
                    passed = [
                        (name, response.headers[name])
                        for name in _PASSED_DOWN
                        if name in response.headers
                    ]
                    if first is None:
                        await exchange.begin(*(first := (response.status_code, passed)))
                    elif first != (response.status_code, passed):
                        raise Refused(502, "it changed while it was read")
                    async for piece in response.aiter_raw():
                        if (seen := seen + len(piece)) > sent:
                            await exchange.write(piece[sent - seen :])
                            sent = seen
                return await exchange.end()
            except httpx.HTTPError as error:
                if (failures := 0 if sent > before else failures + 1) > 1:
                    cause = f"{url.host} broke off: {error!r}"
                    is_outage = is_known or await self._is_down(url)
                    raise Outage(cause) if is_outage else Refused(502, cause) from None
