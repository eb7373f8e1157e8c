"""Makes single requests to a service's upstream, with the node's credentials."""

import base64
import contextlib
import email.utils
import ssl
import time
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

import httpx
import trio

from dsec.dsecd.gateway.shared import Service
from libdsec.http_server import HttpError

_MAX_DOCUMENT_BYTES = 128 << 20
_RESPONSE_HEADERS = (
    "content-type",
    "content-length",
    "content-range",
    "content-encoding",
    "accept-ranges",
    "last-modified",
    "etag",
)
_TLS = ssl.create_default_context()  # while the host's certificates can still be read


class Failure(Exception):
    """One attempt has failed. That is not yet an outage."""

    def __init__(self, cause: str, *, status: int = 0, timed_out: bool = False) -> None:
        super().__init__(cause)
        self.status = status
        self.timed_out = timed_out


class Invalid(Failure):
    """The upstream has given a document that is not of the kind that was asked for."""


class Document(NamedTuple):
    """An index page or a package's metadata."""

    url: httpx.URL
    content_type: str
    body: bytes
    fetched_at: float
    modified_at: float | None
    """When the upstream says that it was last modified."""


class Head(NamedTuple):
    """The status of an upstream's response, and those of its headers that a sandbox gets."""

    status: int
    headers: list[tuple[str, str]]


def head_of(response: httpx.Response) -> Head:
    headers = response.headers
    return Head(response.status_code, [(x, headers[x]) for x in _RESPONSE_HEADERS if x in headers])


def _authorization(service: Service, url: httpx.URL) -> str:
    if service.token:
        return f"Bearer {service.token}"
    return "Basic " + base64.b64encode(f"{url.username}:{url.password}".encode()).decode()


class Client:
    """The connections to one service's upstreams, which all sandboxes share."""

    def __init__(self, service: Service) -> None:
        given = [httpx.URL(each.rstrip("/") + "/") for each in service.upstreams]
        self.urls = [each.copy_with(userinfo=b"") for each in given]
        self._credentials = {
            (each.scheme, each.netloc): _authorization(service, each)
            for each in given
            if service.token or each.username
        }
        tls = _TLS
        if service.certificates:
            tls = ssl.create_default_context(cadata=service.certificates)
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=32)
        self._client = httpx.AsyncClient(verify=tls, proxy=service.proxy, limits=limits)

    @contextlib.asynccontextmanager
    async def open(
        self, method: str, url: httpx.URL, headers: dict[str, str], timeout_s: float
    ) -> AsyncIterator[httpx.Response]:
        """Send a request, and yield its response with the body unread.

        Raise Failure if the upstream fails, also while the body is read. The request is built
        without httpx's cookie jar, so that no cookie passes from one sandbox to another.
        """
        headers = {"user-agent": "dsec"} | headers
        if authorization := self._credentials.get((url.scheme, url.netloc)):
            headers["authorization"] = authorization
        timeout = {"timeout": httpx.Timeout(timeout_s).as_dict()}
        request = httpx.Request(method, url, headers=headers, extensions=timeout)
        try:
            response = await self._client.send(request, stream=True, follow_redirects=True)
            try:
                if (status := response.status_code) >= 500 or status in (408, 429):
                    raise Failure(f"{url.host} answered {status}", status=status)
                yield response
            finally:
                with trio.CancelScope(shield=True):
                    await response.aclose()
        except (httpx.HTTPError, httpx.InvalidURL, ssl.SSLError) as error:
            cause = f"{url.host}: {str(error) or type(error).__name__}"
            raise Failure(cause, timed_out=isinstance(error, httpx.TimeoutException)) from None

    async def fetch(
        self, url: httpx.URL, accept: str, timeout_s: float, on_progress: Callable[[int], None]
    ) -> Document | int:
        """Return the document, or else the status with which the upstream has refused it."""
        headers = {"accept": accept, "accept-encoding": "gzip"}
        async with self.open("GET", url, headers, timeout_s) as response:
            if response.status_code != 200:
                return response.status_code
            body = bytearray()
            async for piece in response.aiter_bytes():
                body += piece
                on_progress(len(piece))
                if len(body) > _MAX_DOCUMENT_BYTES:
                    raise HttpError(502, f"the index is over {_MAX_DOCUMENT_BYTES >> 20} MiB")
            content_type = response.headers.get("content-type", "")
            modified = email.utils.parsedate_tz(response.headers.get("last-modified"))
            modified_at = email.utils.mktime_tz(modified) if modified else None
            return Document(response.url, content_type, bytes(body), time.monotonic(), modified_at)
