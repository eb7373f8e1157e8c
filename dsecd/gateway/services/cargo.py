"""Serves a sparse registry of Cargo's.

A crate's file is served only if its index lists the version, and the sandbox's rule allows that.
"""

import json
import re
from typing import NamedTuple

import h11
import trio

from dsec.dsecd.gateway.sandboxes import Denied, SandboxState
from dsec.dsecd.gateway.services.client import Document, Invalid
from dsec.dsecd.gateway.services.exchange import Exchange
from dsec.dsecd.gateway.services.transfers import Digest
from dsec.dsecd.gateway.services.upstream import Upstream
from dsec.dsecd.gateway.waits import Wait
from dsec.isolation.network.rules import NAME, parse_time
from libdsec.http_server import HttpError

_NAME = r"[A-Za-z0-9_-]{1,64}"
_INDEX = re.compile(rf"/[\w/-]{{1,5}}/({_NAME})", re.ASCII)
_FILE = re.compile(rf"/crates/({_NAME})/([0-9A-Za-z.+-]{{1,128}})/download")
_CANARY = "libc"


class _Version(NamedTuple):
    name: str
    """The crate's name, with the capitals that its file's URL has."""
    checksum: str
    released_at: float | None
    line: bytes


def _directory_of(name: str) -> str:
    """Return the directory of the index that has a crate's file."""
    if len(name) < 3:
        return str(len(name))
    return f"3/{name[0]}" if len(name) == 3 else f"{name[:2]}/{name[2:4]}"


def _parse_versions(document: Document) -> dict[str, _Version]:
    versions = {}
    try:
        for line in filter(bytes.strip, document.body.splitlines()):
            about = json.loads(line)
            released_at = parse_time(about.get("pubtime"))
            version = _Version(str(about["name"]), str(about["cksum"]), released_at, line)
            versions[about["vers"]] = version
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Invalid(f"{document.url.host} gave an index that is not valid") from None
    return versions


def _parse_settings(document: Document) -> str:
    """Return the template of the URLs of the registry's files."""
    try:
        template = str(json.loads(document.body)["dl"])
    except (ValueError, LookupError, TypeError):
        raise Invalid(f"{document.url.host} gave settings that are not valid") from None
    return template if "{" in template else f"{template.rstrip('/')}/{{crate}}/{{version}}/download"


async def _read_versions(
    upstream: Upstream, name: str, wait: Wait, threads: trio.CapacityLimiter | None = None
) -> dict[str, _Version]:
    path = f"{_directory_of(name)}/{name}".lower()
    return await upstream.document(path, "*/*", _parse_versions, wait, threads)


async def has_dates(upstream: Upstream, wait: Wait) -> bool:
    """Say whether the index gives release dates. One that lacks the canary is taken to."""
    try:
        versions = await _read_versions(upstream, _CANARY, wait)
    except HttpError as refusal:
        if refusal.status == 404:
            return True
        raise
    return any(each.released_at for each in versions.values())


async def open_tunnel(
    sandbox: SandboxState, request: h11.Request, stream: trio.abc.Stream, *, is_on: bool
) -> str:
    """Accept Cargo's CONNECT to the public registry's index, and return the host that it names.

    With the service as its proxy, Cargo keeps crates under that registry's name, where it finds
    them again offline or in a snapshot. No tunnel leads anywhere but to this service.
    """
    host = request.target.decode("latin-1").removesuffix(":443")
    if not (is_on and host.startswith("index.") and NAME.fullmatch(host)):
        await stream.send_all(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
        raise Denied(request.target[:300].decode("ascii", "backslashreplace"))
    await stream.send_all(b"HTTP/1.1 200 OK\r\n\r\n")
    return host


async def _serve_file(
    upstream: Upstream, exchange: Exchange, number: str, version: _Version | None
) -> None:
    if version is None:
        raise HttpError(404, "not found")
    if not exchange.offers(version.released_at):
        raise exchange.withhold(f"{version.name}@{number}")
    async with exchange.sandbox.documents:
        url = await upstream.document("config.json", "*/*", _parse_settings, exchange.wait)
    markers = {
        "{crate}": version.name,
        "{version}": number,
        "{prefix}": _directory_of(version.name),
        "{lowerprefix}": _directory_of(version.name).lower(),
        "{sha256-checksum}": version.checksum,
    }
    for marker, value in markers.items():
        url = url.replace(marker, value)
    digest = Digest.if_known("sha256", version.checksum)
    await upstream.relay(
        exchange, upstream.urls[0].join(url), is_offered=True, is_immutable=True, digest=digest
    )


def _index(exchange: Exchange, name: str, versions: dict[str, _Version]) -> bytes:
    lines = [each.line + b"\n" for each in versions.values() if exchange.offers(each.released_at)]
    if versions and not lines:
        raise exchange.withhold(name)
    return b"".join(lines)


async def serve(upstream: Upstream, exchange: Exchange) -> None:
    """Answer a request for the registry's settings, a crate's index, or one of its files."""
    path = exchange.path.replace("%2B", "+")
    if path == "/config.json":
        settings = json.dumps({"dl": f"{exchange.origin}/crates"})
        return await exchange.respond(200, "application/json", settings.encode())
    file = _FILE.fullmatch(path)
    if not (found := file or _INDEX.fullmatch(path)):
        raise HttpError(404, "not found")
    exchange.check_name(name := found[1])
    async with exchange.sandbox.documents:
        versions = await _read_versions(upstream, name, exchange.wait, exchange.sandbox.parsing)
        if not file:
            body = _index(exchange, name, versions)
            del versions  # the cache may drop it, while the sandbox reads slowly
            return await exchange.respond(200, "text/plain", body)
        version = versions.get(file[2])
        del versions
    return await _serve_file(upstream, exchange, file[2], version)
