"""Services that pass on what lies below an upstream's URL: apt's archives, and operators' own."""

import re
import urllib.parse

from dsec.dsecd.common.http_server import HttpError
from dsec.dsecd.gateway.services.exchange import Exchange
from dsec.dsecd.gateway.services.upstream import Upstream
from dsec.dsecd.gateway.shared import upstream_of_archive

_IN_AN_ARCHIVE = re.compile(r"(.*?/)((?:dists|pool)/.*)")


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


async def serve_apt(upstream: Upstream, exchange: Exchange) -> None:
    """Answer a request for a file of an apt archive, from the upstream that mirrors it."""
    if found := _IN_AN_ARCHIVE.fullmatch(exchange.path):
        urls = [str(each) for each in upstream.urls]
        number = upstream_of_archive(urls, exchange.header("host") or "", found[1])
        if number is not None:
            url = upstream.urls[number].join(_below(found[2]))
            await upstream.relay(exchange, url, number=number)
            return
    raise HttpError(404, "the node has no such archive")
