"""Services that pass on what lies below an upstream's URL: apt's archives, and operators' own."""

import re
import urllib.parse

from dsec.dsecd.common.http_server import HttpError
from dsec.dsecd.gateway.services.exchange import Exchange
from dsec.dsecd.gateway.services.upstream import Upstream
from dsec.dsecd.gateway.shared import upstream_of_archive

_IN_AN_ARCHIVE = re.compile(r"(.*?/)((?:dists|pool)/.*)")


def _below(path: str) -> str:
    """Servers differ on what leads up and out, so all that might is refused."""
    plain = urllib.parse.unquote(urllib.parse.unquote(path))
    if len(path) > 2048 or re.search(r"(^|[/;])\.\.|\\|[\0-\x1f#]", plain):
        raise HttpError(400, "that path is not served")
    return f"./{path.lstrip('/')}"


async def serve_http(upstream: Upstream, exchange: Exchange) -> None:
    query = "".join(exchange.request.target.decode().partition("?")[1:])[:2048]
    url = upstream.urls[0].join(_below(exchange.path) + query)
    await upstream.relay(exchange, url, is_static=False)


async def serve_apt(upstream: Upstream, exchange: Exchange) -> None:
    if found := _IN_AN_ARCHIVE.fullmatch(exchange.path):
        number = upstream_of_archive(
            [*map(str, upstream.urls)], exchange.header("host") or "", found[1]
        )
        if number is not None:
            url = upstream.urls[number].join(_below(found[2]))
            return await upstream.relay(exchange, url, number=number)
    raise HttpError(404, "the node has no such archive")
