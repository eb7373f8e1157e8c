"""Probes an upstream, by fetching a page and a file that the node picks."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import httpx
import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.gateway import probes
from dsec.dsecd.gateway.probes import Probe
from dsec.dsecd.gateway.services.client import Client, Document, Failure, Invalid
from dsec.dsecd.gateway.waits import PROGRESS_BYTES
from libdsec.http_server import HttpError

_IO_TIMEOUT_S = 60
_OVERLOADED = (429, 503)
_QUIET_S = 1.5
"""Longer than the window of a limit on requests a second."""
_BYTES_OF_A_WORKING_SERVER = 256 << 10


class Canary(NamedTuple):
    """A package that nearly every index has."""

    path: str
    accept: str
    file_in: Callable[[Document], str | None]
    """A function that returns the URL of one of its files, if any. It may raise Invalid."""


class Health:
    """Probes what lies below one URL. Pages and files have a probe each, as their hosts may differ.

    With no canary, the page is that URL itself, and even a refusal shows that the server works.
    """

    def __init__(self, client: Client, base: httpx.URL, canary: Canary | None) -> None:
        self.pages = Probe(self._check_pages)
        self.files = Probe(self._check_files)
        self.served_file: httpx.URL | None = None
        """A file that has been served well. It is probed if there is no canary's file."""
        self.throttled_at = -math.inf
        """When the upstream last recovered as soon as the node's requests had stopped."""
        self._client = client
        self._base = base
        self._canary = canary
        self._canary_file: httpx.URL | None = None
        self._has_served_canary_file = False
        self._quiet_periods: list[trio.Event] = []

    async def wait_while_quiet(self) -> None:
        """Wait while a probe holds requests back. Call this before each request for a sandbox."""
        while self._quiet_periods:
            await self._quiet_periods[0].wait()

    async def _check_pages(self) -> str | None:
        return await self._judge(self.pages, self._fetch_page)

    async def _check_files(self) -> str | None:
        asked_at = time.monotonic()
        cause = await self.pages.failure_since(asked_at) if self._canary else None
        if self._canary_file or self.served_file:
            return await self._judge(self.files, self._fetch_file)
        return cause or await self.pages.failure_since(asked_at)

    async def _judge(self, probe: Probe, fetch: probes.Check) -> str | None:
        """Run a probe's request, and return the cause if the upstream is failing."""
        cause, status = await self._attempt(probe, fetch)
        if status in _OVERLOADED:
            # A sandbox's flood may be the reason, so hold all requests back, and ask again.
            ended = trio.Event()
            self._quiet_periods.append(ended)
            try:
                await trio.sleep(_QUIET_S)
                cause, _ = await self._attempt(probe, fetch)
            finally:
                self._quiet_periods.remove(ended)
                ended.set()
            if cause is None:
                self.throttled_at = time.monotonic()
        return cause

    async def _attempt(self, probe: Probe, fetch: probes.Check) -> tuple[str | None, int]:
        """Return the cause of a failure, and the HTTP status behind it if there is one."""
        status = 0
        served_before = probe.bytes_served

        async def check() -> str | None:
            nonlocal status
            try:
                return await fetch()
            except Failure as failure:
                status = failure.status
                return str(failure)
            except HttpError as refusal:
                return refusal.message

        late = f"it did not answer in {probes.TIMEOUT_S} s"
        cause = await probes.with_timeout(check, late)
        if cause == late and probe.bytes_served - served_before >= _BYTES_OF_A_WORKING_SERVER:
            return None, 0  # downloads are filling the link, and a sandbox can bring that about
        return cause, status

    async def _fetch_page(self) -> str | None:
        if self._canary is None:
            if (url := self.served_file) and await self._read_start_of(url) == 401:
                return f"{url.host} no longer takes the node's credentials"
            await self._read_start_of(self._base)
            return None
        url = self._base.join(self._canary.path)
        page = await self._client.fetch(url, self._canary.accept, _IO_TIMEOUT_S, lambda size: None)
        if isinstance(page, int):
            is_failure = page in (401, 403) or self._canary_file is not None
            return f"{url.host} answered {page}" if is_failure else None
        if file := await run_blocking(self._canary.file_in, page):
            self._canary_file = page.url.join(file)
        elif self._canary_file:
            raise Invalid(f"{url.host} gave a page that lists no file")
        return None

    async def _fetch_file(self) -> str | None:
        if url := self._canary_file:
            status = await self._read_start_of(url)
            self._has_served_canary_file |= status == 200
            if status != 200 and self._has_served_canary_file:
                return f"{url.host} answered {status}"
        elif url := self.served_file:
            status = await self._read_start_of(url)
            if status == 401:
                return f"{url.host} no longer takes the node's credentials"
            if status != 200:
                self.served_file = None  # an archive drops its old files
        return None

    async def _read_start_of(self, url: httpx.URL) -> int:
        """Read the first bytes at a URL, and return the HTTP status."""
        async with self._client.open("GET", url, {}, _IO_TIMEOUT_S) as response:
            async for _ in response.aiter_raw():
                if response.num_bytes_downloaded >= PROGRESS_BYTES:
                    break
            return response.status_code
