"""Serves the part of npm's registry that installing needs.

A tarball is served only if its package's document lists it, and the rule allows its version.
"""

import base64
import contextlib
import functools
import json
import re
import urllib.parse
from typing import Any, NamedTuple

import trio

from dsec.dsecd.gateway.services.client import Document, Invalid
from dsec.dsecd.gateway.services.exchange import Exchange
from dsec.dsecd.gateway.services.health import Canary
from dsec.dsecd.gateway.services.transfers import Digest
from dsec.dsecd.gateway.services.upstream import Upstream
from dsec.dsecd.gateway.waits import Wait
from dsec.isolation.network.rules import parse_time
from libdsec.http_server import HttpError

_FULL = "application/json"
_SHORT = "application/vnd.npm.install-v1+json, application/json;q=0.8"
_PART = r"[A-Za-z0-9_-][A-Za-z0-9._-]{0,213}"
_ROUTE = re.compile(rf"/((?:@{_PART}/)?{_PART})(?:/-/(?:@{_PART}/)?([^/]+\.tgz))?")
_DIRECTORIES_OF_A_MIRROR = re.compile(r"(/[\w.-]+){1,8}?(?=(/@[^/]+)?/[^/@]+/-/)", re.ASCII)
"""What a tarball's URL in a lock file may have before the package's name."""


class _Version(NamedTuple):
    url: str
    """Where the upstream has its tarball."""
    digest: Digest | None
    time: str | None
    released_at: float | None
    entry: bytes
    """Its member of the document's `versions`, in JSON, with a link that leads to this service."""


class _Package(NamedTuple):
    versions: dict[str, _Version]
    by_file_name: dict[str, list[_Version]]
    tags: dict[str, str]


def _digest(dist: dict[str, Any]) -> Digest | None:
    algorithm, _, encoded = str(dist.get("integrity")).partition("-")
    with contextlib.suppress(ValueError):  # it may list several
        return Digest.if_known(algorithm, base64.b64decode(encoded, validate=True).hex())
    return None


def _parse(tarballs_url: str, document: Document) -> _Package:
    """Parse a package's document, whose tarballs this service has under `tarballs_url`."""
    try:
        given = json.loads(document.body)
        times = given.get("time") or {}
        tags = {tag: str(number) for tag, number in (given.get("dist-tags") or {}).items()}
        package = _Package({}, {}, tags)
        for number, about in (given.get("versions") or {}).items():
            if "tarball" not in about.get("dist", ()):
                continue
            dist = about["dist"]
            url = dist["tarball"]
            file_name = urllib.parse.unquote(url.partition("?")[0].rpartition("/")[2])
            dist["tarball"] = f"{tarballs_url}/{urllib.parse.quote(file_name)}"
            entry = f"{json.dumps(number)}: {json.dumps(about)}".encode()
            time = times.get(number)
            version = _Version(url, _digest(dist), time, parse_time(time), entry)
            package.versions[number] = version
            package.by_file_name.setdefault(file_name, []).append(version)
    except (ValueError, TypeError, AttributeError):
        raise Invalid(f"{document.url.host} gave a document that is not valid") from None
    return package


async def _read_package(
    upstream: Upstream,
    name: str,
    accept: str,
    wait: Wait,
    threads: trio.CapacityLimiter | None = None,
) -> _Package:
    parse = functools.partial(_parse, f"{upstream.service_url}/{name}/-")
    return await upstream.document(name.replace("/", "%2f"), accept, parse, wait, threads)


def _last_tarball(document: Document) -> str | None:
    versions = [*_parse("", document).versions.values()]
    return versions[-1].url if versions else None


CANARY = Canary("semver", _SHORT, _last_tarball)


async def has_dates(upstream: Upstream, wait: Wait) -> bool:
    """Say whether the registry gives release dates, judging by the canary package.

    A registry has no list of its packages, so one that lacks the canary is taken to give them. Any
    undated version is then withheld.
    """
    try:
        package = await _read_package(upstream, CANARY.path, _FULL, wait)
    except HttpError as refusal:
        if refusal.status == 404:
            return True
        raise
    return any(each.time for each in package.versions.values())


def _order(version: str) -> tuple[bool, list[int]]:
    """Return a sort key that puts prereleases before releases, and each by its numbers."""
    return "-" not in version, [*map(int, re.findall("[0-9]{1,18}", version))]


def _document(exchange: Exchange, name: str, package: _Package) -> bytes:
    """Return the package's document, with only the versions that the sandbox's rule allows.

    The rest of the document, such as its readme, is left out, as it describes the latest version.
    """
    if not package.versions:
        raise HttpError(404, "not found")
    versions = {
        number: each
        for number, each in package.versions.items()
        if exchange.offers(each.released_at)
    }
    if not versions:
        raise exchange.withhold(name)
    tags = {tag: number for tag, number in package.tags.items() if number in versions}
    if "latest" not in tags:
        tags["latest"] = max(versions, key=_order)
    times = {number: each.time for number, each in versions.items() if each.time}
    return b'{"name": %s, "versions": {%s}, "dist-tags": %s, "time": %s}' % (
        json.dumps(name).encode(),
        b", ".join(each.entry for each in versions.values()),
        json.dumps(tags).encode(),
        json.dumps(times).encode(),
    )


def _version_in(exchange: Exchange, file_name: str, package: _Package) -> _Version:
    """Return the version that a tarball holds, or raise HttpError if it is not to be served."""
    if file_name not in package.by_file_name:
        raise HttpError(404, "not found")
    for version in package.by_file_name[file_name]:
        if exchange.offers(version.released_at):
            return version
    raise exchange.withhold(file_name)


async def serve(upstream: Upstream, exchange: Exchange) -> None:
    """Answer a request for a package's document or for one of its tarballs."""
    path = urllib.parse.unquote(exchange.path)
    if prefix := _DIRECTORIES_OF_A_MIRROR.match(path):
        path = path[prefix.end() :]
    if not (found := _ROUTE.fullmatch(path)):
        raise HttpError(404, "not found")
    name, file = found.groups()
    exchange.check_name(name)
    async with exchange.sandbox.documents:
        wants_all = not file and "install-v1" not in (exchange.header("accept") or "")
        with_dates = wants_all or exchange.rule.released_before is not None
        accept = _FULL if with_dates else _SHORT
        package = await _read_package(
            upstream, name, accept, exchange.wait, exchange.sandbox.parsing
        )
        if not file:
            body = _document(exchange, name, package)
            del package  # the cache may drop it, while the sandbox reads slowly
            return await exchange.respond(200, "application/json", body)
        version = _version_in(exchange, file, package)
        del package
    url = upstream.urls[0].join(version.url)
    return await upstream.relay(
        exchange, url, is_offered=True, is_immutable=True, digest=version.digest
    )
