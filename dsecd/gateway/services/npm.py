"""Serves the part of npm's registry that installing needs.

A tarball is served only if its package's document lists it, and the rule allows its version.
"""

import base64
import contextlib
import json
import re
import urllib.parse
from typing import Any

from dsec.dsecd.common.http_server import HttpError
from dsec.dsecd.gateway.services.client import Document, Invalid
from dsec.dsecd.gateway.services.exchange import Exchange
from dsec.dsecd.gateway.services.health import Canary
from dsec.dsecd.gateway.services.upstream import Digest, Upstream
from dsec.dsecd.gateway.shared import SERVICE_DOMAIN
from dsec.dsecd.gateway.waits import Wait
from dsec.isolation.network.rules import parse_time

_FULL = "application/json"
_SHORT = "application/vnd.npm.install-v1+json, application/json;q=0.8"
_PART = r"[A-Za-z0-9_-][A-Za-z0-9._-]{0,213}"
_ROUTE = re.compile(rf"/((?:@{_PART}/)?{_PART})(?:/-/(?:@{_PART}/)?([^/]+\.tgz))?")


def _parse(document: Document) -> dict[str, Any]:
    try:
        package: dict[str, Any] = json.loads(document.body)
        versions = package.get("versions") or {}
        package["versions"] = {
            key: each for key, each in versions.items() if "tarball" in each.get("dist", ())
        }
    except (ValueError, TypeError, AttributeError):
        raise Invalid(f"{document.url.host} gave a document that is not valid") from None
    return package


def _last_tarball(document: Document) -> str | None:
    versions = [*_parse(document)["versions"].values()]
    return versions[-1]["dist"]["tarball"] if versions else None


CANARY = Canary("semver", _SHORT, _last_tarball)


async def has_dates(upstream: Upstream, wait: Wait) -> bool:
    """Say whether the registry gives release dates, judging by the canary package.

    A registry has no list of its packages, so one that lacks the canary is taken to give them. Any
    undated version is then withheld.
    """
    try:
        package = await upstream.document(CANARY.path, _FULL, _parse, wait)
    except HttpError as refusal:
        if refusal.status == 404:
            return True
        raise
    return bool(package["versions"].keys() & (package.get("time") or {}).keys())


def _digest(version: dict[str, Any]) -> Digest | None:
    algorithm, _, encoded = str(version["dist"].get("integrity")).partition("-")
    with contextlib.suppress(ValueError):  # it may list several
        return Digest(algorithm, base64.b64decode(encoded, validate=True).hex())
    return None


def _file_name(version: dict[str, Any]) -> str:
    return urllib.parse.unquote(version["dist"]["tarball"].partition("?")[0].rpartition("/")[2])


def _order(version: str) -> tuple[bool, list[int]]:
    """Return a sort key that puts prereleases before releases, and each by its numbers."""
    return "-" not in version, [*map(int, re.findall("[0-9]{1,18}", version))]


def _offer(name: str, package: dict[str, Any], numbers: list[str], base: str) -> bytes:
    """Return the package's document with only these versions, and with tarballs under `base`.

    The rest of the document, such as its readme, is left out, as it describes the latest version.
    """
    versions = {each: package["versions"][each] for each in numbers}
    for each in versions.values():
        each["dist"]["tarball"] = f"{base}/{name}/-/{urllib.parse.quote(_file_name(each))}"
    tags = {tag: each for tag, each in (package.get("dist-tags") or {}).items() if each in versions}
    tags.setdefault("latest", max(versions, key=_order))
    times = {each: at for each, at in (package.get("time") or {}).items() if each in versions}
    return json.dumps(
        {"name": name, "versions": versions, "dist-tags": tags, "time": times}
    ).encode()


async def serve(upstream: Upstream, exchange: Exchange) -> None:
    """Answer a request for a package's document or for one of its tarballs."""
    if not (found := _ROUTE.fullmatch(urllib.parse.unquote(exchange.path))):
        raise HttpError(404, "not found")
    name, file = found.groups()
    exchange.check_name(name)
    async with exchange.sandbox.documents:
        wants_all = not file and "install-v1" not in (exchange.header("accept") or "")
        with_dates = wants_all or exchange.rule.released_before is not None
        path = name.replace("/", "%2f")
        accept = _FULL if with_dates else _SHORT
        package = await upstream.document(
            path, accept, _parse, exchange.wait, exchange.sandbox.parsing
        )
        versions = package["versions"]
        times = package.get("time") or {}
        asked = [each for each in versions if file in (None, _file_name(versions[each]))]
        if not asked:
            raise HttpError(404, "not found")
        offered = [each for each in asked if exchange.offers(parse_time(times.get(each)))]
        if not offered:
            raise exchange.withhold(file or name)
        if not file:
            body = _offer(name, package, offered, f"http://{exchange.service}{SERVICE_DOMAIN}")
            del package, versions, times  # they can be large, and the sandbox may read slowly
            return await exchange.respond(200, "application/json", body)
        url = upstream.urls[0].join(versions[offered[0]]["dist"]["tarball"])
        digest = _digest(versions[offered[0]])
        del package, versions
    return await upstream.relay(exchange, url, is_offered=True, digest=digest)
