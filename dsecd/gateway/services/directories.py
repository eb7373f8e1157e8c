"""Services that pass on what lies below an upstream's URL: apt's archives, and operators' own."""

import re
import urllib.parse

from dsec.dsecd.gateway.services.exchange import Exchange
from dsec.dsecd.gateway.services.upstream import Upstream
from dsec.dsecd.gateway.shared import upstream_of_archive
from libdsec.http_server import HttpError

_IN_AN_ARCHIVE = re.compile(r"(.*?/)((?:dists|pool)/.*)")
_IN_A_FLAT_ARCHIVE = re.compile(
    r"/(InRelease|Release(\.gpg)?|(Packages|Sources|Contents-[\w-]+)(\.\w+)?|by-hash/\w+/\w+)$"
    r"|\.([du]?deb|dsc|diff\.gz|(orig|orig-[\w-]+|debian)\.tar\.\w+)$"
)
"""A flat archive has no fixed directories, so its files are known by their names."""
_MAX_DEPTH = 16


def _below(path: str) -> str:
    """Return the path as a relative URL, or raise HttpError if it could escape from its base.

    Servers differ on what leads up and out, so all that might is refused.
    """
    plain = urllib.parse.unquote(urllib.parse.unquote(path))
    if len(path) > 2048 or re.search(r"(^|[/;])\.\.|\\|[\0-\x1f#]", plain):
        raise HttpError(400, "that path is not served")
    return f"./{path.lstrip('/')}"


async def serve_http(upstream: Upstream, exchange: Exchange) -> None:
    """Answer a request to an operator's service from the same path below its upstream."""
    query = "".join(exchange.request.target.decode().partition("?")[1:])[:2048]
    url = upstream.urls[0].join(_below(exchange.path) + query)
    await upstream.relay(exchange, url, is_static=False)


def _find_in_archives(urls: list[str], host: str, path: str) -> tuple[int, str]:
    """Return the number of the upstream that has a file of apt's, and the file's path in it."""
    path = re.sub(r"/(\./)+", "/", path)
    if found := _IN_AN_ARCHIVE.fullmatch(path):
        number = upstream_of_archive(urls, host, found[1], may_be_mirrored=True)
        if number is not None:
            return number, found[2]
    elif _IN_A_FLAT_ARCHIVE.search(path):
        # Flat archives for different releases often end in one name, so none has a mirror.
        for slash in [*re.finditer("/", path)][:_MAX_DEPTH]:
            number = upstream_of_archive(urls, host, path[: slash.end()], may_be_mirrored=False)
            if number is not None:
                return number, path[slash.end() :]
    raise HttpError(404, "the node has no such archive")


async def serve_apt(upstream: Upstream, exchange: Exchange) -> None:
    """Answer a request for a file of an apt archive, from that archive or else from a mirror."""
    urls = [str(each) for each in upstream.urls]
    number, file = _find_in_archives(urls, exchange.header("host") or "", exchange.path)
    url = upstream.urls[number].join(_below(file))
    is_immutable = file.startswith("pool/") or "/by-hash/" in file
    await upstream.relay(exchange, url, number=number, is_immutable=is_immutable)
