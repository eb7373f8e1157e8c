"""Serves Go's module proxy protocol.

Such a proxy makes a module of any commit of any public repository. So a rule that withholds a path
withholds all below it, and `released_before` goes by the date that the proxy gives each version.
"""

import json
import re
import urllib.parse
from typing import NamedTuple

from dsec.dsecd.common.tasks import for_each
from dsec.dsecd.gateway.services.client import Document, Invalid
from dsec.dsecd.gateway.services.documents import FRESH_S, STALE_S
from dsec.dsecd.gateway.services.exchange import Exchange
from dsec.dsecd.gateway.services.upstream import Upstream
from dsec.isolation.network.rules import parse_time
from libdsec.http_server import HttpError

_PART = r"[a-z0-9_~!-][a-z0-9._~!+-]{0,255}"
"""The protocol writes a capital letter as `!` and the small one."""
_MODULE = rf"{_PART}(?:/{_PART}){{0,31}}"
_OF_A_MODULE = re.compile(rf"/({_MODULE})/(@latest|@v/list|@v/({_PART})\.(info|mod|zip))")
_OF_THE_CHECKSUMS = re.compile(
    rf"/sumdb/{_PART}/(supported|latest|tile/[0-9]+/[0-9a-z/]{{1,64}}(\.p/[0-9]+)?"
    rf"|lookup/(?P<module>{_MODULE})@{_PART})"
)
_MAX_VERSIONS = 10_000
_DATES_AT_ONCE = 8


class _Info(NamedTuple):
    version: str
    released_at: float | None
    body: bytes


def _parse_info(document: Document) -> _Info:
    try:
        given = json.loads(document.body)
        about = {"Version": str(given["Version"]), "Time": given.get("Time")}
    except (ValueError, LookupError, TypeError):
        raise Invalid(f"{document.url.host} gave a version that is not valid") from None
    return _Info(str(about["Version"]), parse_time(about["Time"]), json.dumps(about).encode())


def _parse_list(document: Document) -> list[str]:
    """Return the versions in a list, each of which is the first word of a line."""
    lines = document.body.decode(errors="replace").splitlines()[:_MAX_VERSIONS]
    versions = [line.split()[0] for line in lines if line.strip()]
    if not all(re.fullmatch(_PART, _escaped(each)) for each in versions):
        raise Invalid(f"{document.url.host} gave a list that is not valid")
    return versions


def _escaped(version: str) -> str:
    return re.sub("[A-Z]", lambda capital: f"!{capital[0].lower()}", version)


def _check_path(exchange: Exchange, module: str) -> None:
    """Raise HttpError if the rule withholds a module's path, or one that it lies below."""
    parts = [each.removesuffix(".git") for each in module.replace("!", "").split("/")]
    for count in range(1, len(parts) + 1):
        exchange.check_name("/".join(parts[:count]))


async def _read_info(
    upstream: Upstream, exchange: Exchange, path: str, fresh_s: float = FRESH_S
) -> _Info:
    async with exchange.sandbox.documents:
        threads = exchange.sandbox.parsing
        return await upstream.document(path, "*/*", _parse_info, exchange.wait, threads, fresh_s)


async def _offered_versions(upstream: Upstream, exchange: Exchange, module: str) -> list[str]:
    offered = set()

    async def note_if_offered(version: str) -> None:
        if exchange.has_hung_up:
            raise HttpError(408, "the request was given up")
        path = f"{module}/@v/{_escaped(version)}.info"
        released_at = None
        try:  # A listed version's date never changes.
            released_at = (await _read_info(upstream, exchange, path, STALE_S)).released_at
        except HttpError as refusal:
            if refusal.status != 404:
                raise
        exchange.wait.note_progress()
        if exchange.offers(released_at):
            offered.add(version)

    async with exchange.sandbox.documents:
        versions = await upstream.document(
            f"{module}/@v/list", "*/*", _parse_list, exchange.wait, exchange.sandbox.parsing
        )
    if exchange.rule.released_before is None:
        return versions
    await for_each(versions, note_if_offered, _DATES_AT_ONCE)
    return [each for each in versions if each in offered]


async def serve(upstream: Upstream, exchange: Exchange) -> None:
    """Answer a request for a module's versions or files, or for the checksum database."""
    path = urllib.parse.unquote(exchange.path)
    if found := _OF_THE_CHECKSUMS.fullmatch(path):
        if found["module"]:
            _check_path(exchange, found["module"])
        return await upstream.relay(exchange, upstream.urls[0].join(f".{path}"), is_static=False)
    if not (found := _OF_A_MODULE.fullmatch(path)):
        raise HttpError(404, "not found")
    module, wanted, version, suffix = found.groups()
    _check_path(exchange, module)
    if wanted == "@v/list":
        versions = await _offered_versions(upstream, exchange, module)
        lines = "".join(f"{each}\n" for each in versions)
        return await exchange.respond(200, "text/plain", lines.encode())

    is_file = suffix in ("mod", "zip")
    if not is_file or exchange.rule.released_before is not None:
        about = f"{module}/@v/{version}.info" if version else f"{module}/@latest"
        info = await _read_info(upstream, exchange, about)
        if not exchange.offers(info.released_at):
            raise exchange.withhold(f"{module}@{info.version}")
        if not is_file:
            return await exchange.respond(200, "application/json", info.body)
        if _escaped(info.version) != version:  # a branch may have moved since it was dated
            raise HttpError(404, "not found")
    return await upstream.relay(exchange, upstream.urls[0].join(f".{path}"), is_immutable=True)
