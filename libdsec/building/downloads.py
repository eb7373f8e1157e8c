"""Fetches the URLs of ADD. They are fetched on the caller's machine, so only from public hosts."""

import contextlib
import hashlib
import http.client
import ipaddress
import socket
import ssl
import urllib.error
import urllib.parse
import urllib.request
from email.utils import parsedate_to_datetime
from typing import IO, Any

from libdsec.building.trees import MADE_AT
from libdsec.errors import InvalidArgument, Unavailable

MAX_BYTES = 16 << 30
_TIMEOUT_S = 60


def _public_addresses(name: str) -> list[str]:
    hosts = [str(each[4][0]) for each in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]
    if not all(map(is_public, hosts)):
        raise InvalidArgument(f"ADD fetches only from public addresses, unlike {name}'s")
    return hosts


def _connect_if_public(address: tuple[str, int], *rest: Any) -> socket.socket:
    """Connect to the very address that has been checked. The caller's own proxy is trusted."""
    proxies = (url for scheme, url in urllib.request.getproxies().items() if scheme != "no")
    for url in proxies:
        parts = urllib.parse.urlsplit(url if "://" in url else f"//{url}")
        if address == (parts.hostname, parts.port or 80):
            return socket.create_connection(address, *rest)
    hosts = _public_addresses(address[0])
    for host in hosts[:-1]:
        try:
            return socket.create_connection((host, address[1]), *rest)
        except OSError:
            continue
    return socket.create_connection((hosts[-1], address[1]), *rest)


def is_public(host: str) -> bool:
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_global


class _PublicOnly(urllib.request.AbstractHTTPHandler):
    """Opens HTTP and HTTPS, also after a redirect, with `_connect_if_public`."""

    http_request = https_request = urllib.request.AbstractHTTPHandler.do_request_

    def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        def connection(host: str, **options: Any) -> http.client.HTTPConnection:
            is_plain = request.type == "http"
            kind = http.client.HTTPConnection if is_plain else http.client.HTTPSConnection
            made = kind(host, **options)
            made._create_connection = _connect_if_public  # type: ignore[attr-defined]
            return made

        with contextlib.suppress(socket.gaierror):  # Perhaps only a proxy can look the name up.
            _public_addresses(urllib.parse.urlsplit(request.full_url).hostname or "")
        return self.do_open(connection, request)

    https_open = http_open


def _modified_at(header: str | None) -> int:
    try:
        return int(parsedate_to_datetime(header or "").timestamp())
    except ValueError:
        return MADE_AT


def download(url: str, file: IO[bytes]) -> tuple[str, int]:
    """Write what a URL has to a file, and return its SHA-256 and its time. This blocks."""
    opener = urllib.request.OpenerDirector()
    for handler in (
        urllib.request.ProxyHandler(),
        urllib.request.HTTPRedirectHandler(),
        urllib.request.HTTPErrorProcessor(),
        urllib.request.HTTPDefaultErrorHandler(),
        urllib.request.UnknownHandler(),
        _PublicOnly(),
    ):
        opener.add_handler(handler)
    digest = hashlib.sha256()
    failure = f"cannot fetch from {url.split('/')[2].rpartition('@')[2][:100]}"
    try:
        with opener.open(url, timeout=_TIMEOUT_S) as response:
            while piece := response.read(1 << 20):
                digest.update(piece)
                file.write(piece)
                if file.tell() > MAX_BYTES:
                    raise InvalidArgument(f"{failure}: the file is over {MAX_BYTES >> 30} GiB")
            if response.length:
                raise Unavailable(f"{failure}: the download broke off")
            return digest.hexdigest(), _modified_at(response.headers["Last-Modified"])
    except urllib.error.HTTPError as error:
        error.close()
        kind = Unavailable if error.code >= 500 or error.code in (408, 429) else InvalidArgument
        raise kind(f"{failure}: {error}") from None
    except (ValueError, http.client.InvalidURL) as error:
        raise InvalidArgument(f"{failure}: {error}") from None
    except (OSError, http.client.HTTPException) as error:
        is_refused = isinstance(getattr(error, "reason", None), ssl.SSLCertVerificationError)
        raise (InvalidArgument if is_refused else Unavailable)(f"{failure}: {error}") from None
