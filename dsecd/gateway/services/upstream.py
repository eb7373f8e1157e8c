"""A service's upstream, as requests from sandboxes use it: with retries, checks and a cache."""

import hashlib
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import httpx
import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.common.http_server import HttpError
from dsec.dsecd.gateway.services.client import Client, Document, Failure
from dsec.dsecd.gateway.services.exchange import Exchange
from dsec.dsecd.gateway.services.health import Canary, Health
from dsec.dsecd.gateway.services.retries import Retries
from dsec.dsecd.gateway.shared import Service
from dsec.dsecd.gateway.waits import SLOW_S, Outage, Wait

_CACHE_BYTES = 256 << 20
_ENTRY_OVERHEAD_BYTES = 1024
_FRESH_S = 60
_STALE_S = 3600
_REQUEST_HEADERS = ("range", "if-range", "if-modified-since", "if-none-match", "accept")
_RESPONSE_HEADERS = (
    "content-type",
    "content-length",
    "content-range",
    "content-encoding",
    "accept-ranges",
    "last-modified",
    "etag",
)
_REFUSALS = (401, 403, 404)
_ALGORITHMS = ("md5", "sha1", "sha256", "sha384", "sha512")

_Parsed = TypeVar("_Parsed")


class Digest(NamedTuple):
    """What an index says that a file hashes to."""

    algorithm: str
    hexadecimal: str


class _Transfer:
    """Passes a file on to a sandbox. If the upstream breaks off, the next response continues it."""

    def __init__(self, exchange: Exchange, digest: Digest | None) -> None:
        self.sent = 0
        self.head: tuple[int, list[tuple[str, str]]] | None = None
        self._exchange = exchange
        self._digest = digest if digest and digest.algorithm in _ALGORITHMS else None
        self._hash = hashlib.new(self._digest.algorithm if self._digest else "sha256")

    async def pass_on(self, response: httpx.Response) -> None:
        headers = response.headers
        head = response.status_code, [(x, headers[x]) for x in _RESPONSE_HEADERS if x in headers]
        if self.head is None:
            self.head = head
            if response.status_code != 200 or "content-encoding" in headers:
                self._digest = None
            await self._exchange.response.begin(*head)
        elif self.head != head:
            raise Failure(f"{response.url.host} changed the file while it was read")
        received = 0
        async for piece in response.aiter_raw():
            self._exchange.wait.count_progress(len(piece))
            received += len(piece)
            if received > self.sent:
                new = piece[self.sent - received :]
                if self._digest:
                    self._hash.update(new)
                if str(received) == headers.get("content-length"):
                    self._verify(response.url)  # before the sandbox has all of it, and goes on
                await self._exchange.response.write(new)
                self.sent = received
        self._verify(response.url)

    def _verify(self, url: httpx.URL) -> None:
        if self._digest and self._hash.hexdigest() != self._digest.hexadecimal.lower():
            raise Outage(f"{url.host} gave a file that does not match its {self._digest.algorithm}")


class Upstream:
    """All the upstream URLs of one service. Only apt has more than one."""

    def __init__(self, service: Service, canary: Canary | None) -> None:
        self._client = Client(service)
        self.urls = self._client.urls
        self.healths = [Health(self._client, each, canary) for each in self.urls]
        self._has_canary = canary is not None
        self._documents: OrderedDict[tuple[str, str], Document] = OrderedDict()
        self._cached_bytes = 0

    async def document(
        self,
        path: str,
        accept: str,
        parse: Callable[[Document], _Parsed],
        wait: Wait,
        threads: trio.CapacityLimiter | None = None,
    ) -> _Parsed:
        """Fetch a document and parse it, in one of `threads`. `parse` may raise Invalid.

        If the upstream fails, a copy from the last hour is used. If it has no such document, this
        raises HttpError.
        """
        key = (path, accept)
        retries = Retries(self.healths[0], wait)
        known = self._documents.get(key)
        if known and time.monotonic() - known.fetched_at > _STALE_S:
            known = None
        while not known or time.monotonic() - known.fetched_at > _FRESH_S:
            try:
                found = await self._fetch(path, accept, wait, await retries.begin_attempt())
                with wait.paused():
                    parsed = await run_blocking(parse, found, limiter=threads)
            except Failure as failure:
                if known:
                    break
                await retries.after(failure)
            else:
                self._remember(key, found)
                return parsed
        with wait.paused():
            return await run_blocking(parse, known, limiter=threads)

    async def _fetch(self, path: str, accept: str, wait: Wait, timeout_s: float) -> Document:
        url = self.urls[0].join(f"./{path}")
        found = await self._client.fetch(url, accept, timeout_s, wait.count_progress)
        if isinstance(found, int):
            await self._check_refusal(url, found, wait)
            raise HttpError(404, "not found")
        return found

    async def _check_refusal(self, url: httpx.URL, status: int, wait: Wait) -> None:
        """Raise Failure if the upstream has refused a request, and fails its probe as well.

        An upstream that has lost its data, or the node's credentials, refuses everything.
        """
        if self._has_canary and status in _REFUSALS:
            refused_at = time.monotonic()
            if await wait.check(refused_at) and await wait.probe.failure_since(refused_at):
                raise Failure(f"{url.host} answered {status}")

    def _remember(self, key: tuple[str, str], document: Document) -> None:
        if earlier := self._documents.pop(key, None):
            self._cached_bytes -= len(earlier.body) + _ENTRY_OVERHEAD_BYTES
        self._documents[key] = document
        self._cached_bytes += len(document.body) + _ENTRY_OVERHEAD_BYTES
        while self._cached_bytes > _CACHE_BYTES:
            _, oldest = self._documents.popitem(last=False)
            self._cached_bytes -= len(oldest.body) + _ENTRY_OVERHEAD_BYTES

    async def relay(
        self,
        exchange: Exchange,
        url: httpx.URL,
        *,
        number: int = 0,
        is_offered: bool = False,
        is_static: bool = True,
        digest: Digest | None = None,
    ) -> None:
        """Pass a file on to the sandbox, from the upstream with that number.

        `is_offered` says that an index of the upstream's lists the file. `is_static` says that the
        upstream serves only files, so that one which it has begun to send is as good as offered.
        """
        headers = {name: value for name in _REQUEST_HEADERS if (value := exchange.header(name))}
        if not all(each.isascii() and len(each) < 1024 for each in headers.values()):
            raise HttpError(400, "a header is too long, or not ASCII")
        headers["accept-encoding"] = "identity"
        method = exchange.request.method.decode()
        if is_static:
            headers["accept"] = "*/*"
        is_plain = is_static and method == "GET" and headers.keys() == {"accept", "accept-encoding"}
        is_offered &= is_plain

        health = self.healths[number]
        wait = exchange.wait
        began = time.monotonic()
        wait.probe = health.files
        transfer = _Transfer(exchange, digest if is_plain else None)
        retries = Retries(health, wait)
        async with exchange.sandbox.downloads:
            while True:
                sent_before = transfer.sent
                timeout_s = await retries.begin_attempt()
                try:
                    async with self._client.open(method, url, headers, timeout_s) as response:
                        await self._check_refusal(url, response.status_code, wait)
                        is_whole_file = is_plain and response.status_code == 200
                        is_offered |= is_whole_file
                        await transfer.pass_on(response)
                    break
                except Failure as failure:
                    # A sandbox that reads slowly can make the upstream hang up, again and again.
                    if transfer.sent > sent_before:
                        retries = Retries(health, wait)
                    await retries.after(failure, is_offered=is_offered)
        if is_whole_file and time.monotonic() - began < SLOW_S:
            health.served_file = health.served_file or url
        await exchange.response.end()
