"""A service's upstream, as requests from sandboxes use it: with retries, checks and caches."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import TypeVar, cast

import httpx
import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.gateway.services import transfers
from dsec.dsecd.gateway.services.client import Client, Document, Failure
from dsec.dsecd.gateway.services.documents import FRESH_S, CachedDocument, DocumentCache
from dsec.dsecd.gateway.services.exchange import Exchange
from dsec.dsecd.gateway.services.file_cache import CachedFile, FileCache
from dsec.dsecd.gateway.services.health import Canary, Health
from dsec.dsecd.gateway.services.retries import FIRST_TIMEOUT_S, Retries
from dsec.dsecd.gateway.services.transfers import Digest, Transfer
from dsec.dsecd.gateway.shared import SERVICE_DOMAIN, Service
from dsec.dsecd.gateway.waits import SLOW_S, Outage, Wait
from libdsec.http_server import HttpError

_PARSED_BYTES_PER_BYTE = 3
"""About how much memory a parsed document takes, for each byte of its text."""
_UNVERIFIED_LIFE_S = 60
"""How long the cache serves a file that has no digest, and so may have arrived damaged."""
_REQUEST_HEADERS = ("range", "if-range", "if-modified-since", "if-none-match", "accept")
_PLAIN_HEADERS = {"accept": "*/*", "accept-encoding": "identity"}
_REFUSALS = (403, 404)

_Parsed = TypeVar("_Parsed")


def _headers_for_upstream(exchange: Exchange, *, is_static: bool) -> dict[str, str]:
    headers = {name: value for name in _REQUEST_HEADERS if (value := exchange.header(name))}
    if not all(each.isascii() and len(each) < 1024 for each in headers.values()):
        raise HttpError(400, "a header is too long, or not ASCII")
    return headers | (_PLAIN_HEADERS if is_static else {"accept-encoding": "identity"})


class Upstream:
    """All the upstream URLs of the service `name`. Only apt has more than one."""

    def __init__(
        self, name: str, service: Service, canary: Canary | None, files: FileCache
    ) -> None:
        self.service_url = f"http://{name}{SERVICE_DOMAIN}"
        """Where sandboxes find the service."""
        self._client = Client(service)
        self.urls = self._client.urls
        self.healths = [Health(self._client, each, canary) for each in self.urls]
        self._has_canary = canary is not None
        self._documents = DocumentCache()
        self._files = files

    async def document(
        self,
        path: str,
        accept: str,
        parse: Callable[[Document], _Parsed],
        wait: Wait,
        threads: trio.CapacityLimiter | None = None,
        fresh_s: float = FRESH_S,
        size_of: Callable[[_Parsed], int] | None = None,
    ) -> _Parsed:
        """Return what `parse` makes of a document. It runs in `threads`, and may raise Invalid.

        The result is cached, so all callers must parse a document in the same way, and none may
        change the result. If the upstream fails, a copy from the last hour is used. If it has no
        such document, this raises HttpError. `size_of` gives the memory that a result takes.
        """
        key = (path, accept)
        known = await self._documents.find(key, fresh_s)
        retries = Retries(self.healths[0], wait)
        while not known:
            try:
                with self._documents.fetching(key):
                    found = await self._fetch(path, accept, wait, await retries.begin_attempt())
                    with wait.paused():
                        parsed = await run_blocking(parse, found, limiter=threads)
                    size = size_of(parsed) if size_of else _PARSED_BYTES_PER_BYTE * len(found.body)
                    self._documents.add(key, CachedDocument(parsed, size, found.fetched_at))
                    return parsed
            except Failure as failure:
                if not (known := self._documents.get(key)):
                    await retries.after(failure)
        return cast(_Parsed, known.parsed)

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
        if status == 401 or (self._has_canary and status in _REFUSALS):
            refused_at = time.monotonic()
            if await wait.check(refused_at) and await wait.probe.failure_since(refused_at):
                raise Failure(f"{url.host} answered {status}")

    async def relay(
        self,
        exchange: Exchange,
        url: httpx.URL,
        *,
        number: int = 0,
        is_offered: bool = False,
        is_static: bool = True,
        is_immutable: bool = False,
        digest: Digest | None = None,
    ) -> None:
        """Pass a file on to the sandbox, from the upstream with that number.

        `is_offered` says that an index of the upstream's lists the file. `is_static` says that the
        upstream serves only files, so that one which it has begun to send is as good as offered.
        `is_immutable` says that the URL always gives the same file, which may then be cached.
        """
        headers = _headers_for_upstream(exchange, is_static=is_static)
        is_plain = is_static and exchange.request.method == b"GET" and headers == _PLAIN_HEADERS
        health = self.healths[number]
        exchange.wait.probe = health.files
        transfer = Transfer(exchange, digest if is_plain else None)
        began = time.monotonic()
        async with exchange.sandbox.downloads:
            is_sent = False
            if is_plain and is_immutable and self._files.is_on:
                life_s = math.inf if digest else _UNVERIFIED_LIFE_S
                with self._files.reading((self, url, digest), life_s) as (file, is_new):
                    if is_new:
                        exchange.sandbox.start_task(self._download, file, url, digest, health)
                    is_sent = await transfer.pass_on_cached(file)
                del file  # The cache may no longer count its memory.
            if not is_sent:
                await self._relay_directly(
                    exchange, transfer, url, headers, health, is_plain, is_offered
                )
        is_whole_file = is_plain and transfer.head and transfer.head.status == 200
        if is_whole_file and time.monotonic() - began < SLOW_S:
            health.served_file = health.served_file or url
        await exchange.response.end()

    async def _download(
        self, file: CachedFile, url: httpx.URL, digest: Digest | None, health: Health
    ) -> None:
        """Make one attempt to get a file into the cache."""

        def count(size: int) -> None:
            health.files.bytes_served += size

        try:
            with file.download_scope, contextlib.suppress(Failure, Outage):
                await health.wait_while_quiet()
                async with self._client.open(
                    "GET", url, _PLAIN_HEADERS, FIRST_TIMEOUT_S
                ) as response:
                    await transfers.fill(self._files, file, response, digest, count)
        finally:
            file.has_failed = not file.is_whole
            file.wake_readers()

    async def _relay_directly(
        self,
        exchange: Exchange,
        transfer: Transfer,
        url: httpx.URL,
        headers: dict[str, str],
        health: Health,
        is_plain: bool,
        is_offered: bool,
    ) -> None:
        """Make or finish a transfer with requests of its own, until it is done or has failed.

        `is_plain` says that the request is a GET to which the sandbox has added nothing.
        """
        method = exchange.request.method.decode()
        wait = exchange.wait
        retries = Retries(health, wait)
        while True:
            sent_before = transfer.sent
            timeout_s = await retries.begin_attempt()
            try:
                async with self._client.open(method, url, headers, timeout_s) as response:
                    await self._check_refusal(url, response.status_code, wait)
                    await transfer.pass_on(response)
                return
            except Failure as failure:
                # A sandbox that reads slowly can make the upstream hang up, again and again.
                if transfer.sent > sent_before:
                    retries = Retries(health, wait)
                has_begun = transfer.head is not None and transfer.head.status == 200
                await retries.after(failure, is_offered=is_plain and (is_offered or has_begun))
