"""Serves the conda channels that lie below one URL.

Under a rule that withholds anything, the only index is `repodata.json`, which the node filters.
Every client falls back on that one.
"""

import re
import urllib.parse

import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.gateway.services.exchange import Exchange
from dsec.dsecd.gateway.services.repodata import Repodata, package_of
from dsec.dsecd.gateway.services.upstream import Upstream
from libdsec.http_server import HttpError

_PART = r"[A-Za-z0-9_][A-Za-z0-9._+!=-]{0,199}"
_PATH = re.compile(rf"/((?:{_PART}/){{2,6}})({_PART})")
_PACKAGE = re.compile(r".+-.+-.+\.(conda|tar\.bz2)")
_INDEX = re.compile(r"(current_)?repodata.*\.json(\.zst|\.bz2)?|.+\.msgpack\.zst")
_SENDING_TIMEOUT_S = 300
_FRESH_S = 1800
"""A large index takes many seconds to read."""


async def _read_index(upstream: Upstream, exchange: Exchange, directory: str) -> Repodata:
    async def read(name: str) -> Repodata:
        threads = exchange.sandbox.parsing
        return await upstream.document(
            directory + name, "*/*", Repodata, exchange.wait, threads, _FRESH_S, Repodata.size
        )

    try:
        return await read("repodata.json.zst")
    except HttpError as refusal:
        if refusal.status != 404:
            raise
    return await read("repodata.json")


async def _send_index(exchange: Exchange, index: Repodata, directory: str) -> None:
    rule = exchange.rule
    response = exchange.response
    platform = directory.split("/")[-2].encode()
    await response.begin(200, [("Content-Type", "application/json"), ("Cache-Control", "no-store")])
    await response.write(b'{"info": {"subdir": "%s"}, "repodata_version": 1' % platform)
    for section, blocks in index.blocks.items():
        await response.write(b', "%s": {' % section.encode())
        separator = b""
        for block in blocks if exchange.request.method == b"GET" else ():
            with exchange.wait.paused():
                records = await run_blocking(
                    block.select,
                    rule.withhold,
                    rule.released_before,
                    limiter=exchange.sandbox.parsing,
                )
            if records:
                await response.write(separator + records)
                separator = b","
        await response.write(b"}")
    await response.write(b"}\n")
    await response.end()


async def serve(upstream: Upstream, exchange: Exchange) -> None:
    """Answer a request for a channel's index or for a package."""
    path = urllib.parse.unquote(exchange.path)
    if not (found := _PATH.fullmatch(path)):
        raise HttpError(404, "not found")
    directory, name = found.groups()
    if _PACKAGE.fullmatch(name):
        exchange.check_name(package_of(name))
        if exchange.rule.released_before is not None:
            async with exchange.sandbox.documents:
                built_at = (await _read_index(upstream, exchange, directory)).date_of(name)
            if built_at is None:
                raise HttpError(404, "not found")
            if not exchange.offers(built_at):
                raise exchange.withhold(name)
    elif any(exchange.rule) and name == "repodata.json":
        async with exchange.sandbox.documents:
            index = await _read_index(upstream, exchange, directory)
            with trio.fail_after(_SENDING_TIMEOUT_S):  # The index is held until it has been read.
                return await _send_index(exchange, index, directory)
    elif any(exchange.rule) or not _INDEX.fullmatch(name):
        raise HttpError(404, "not found")
    return await upstream.relay(exchange, upstream.urls[0].join(f".{path}"), is_immutable=True)
