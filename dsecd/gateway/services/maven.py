"""Serves a Maven repository.

Its metadata dates no single version. So a version's date is the time at which the upstream says
that its POM was last modified.
"""

import hashlib
import re
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from dsec.dsecd.common.tasks import for_each
from dsec.dsecd.gateway.services.client import Document, Invalid
from dsec.dsecd.gateway.services.documents import STALE_S
from dsec.dsecd.gateway.services.exchange import Exchange
from dsec.dsecd.gateway.services.upstream import Upstream
from dsec.dsecd.gateway.waits import Wait
from libdsec.http_server import HttpError

_PART = r"[A-Za-z0-9_][A-Za-z0-9._+~-]{0,199}"
_PATH = re.compile(rf"/(?:{_PART}/){{1,24}}{_PART}")
_METADATA = re.compile(r"maven-metadata\.xml(?:\.(md5|sha1|sha256|sha512))?")
_FILE_NAME = re.compile(r".+\.[A-Za-z][A-Za-z0-9]*")
_CANARY = "junit/junit/4.12/junit-4.12.pom"
_AFTER_THE_CANARY = 1_500_000_000
"""A time in 2017. A mirror that dates the canary later gives the times at which it has fetched."""
_MAX_VERSIONS = 10_000
_DATES_AT_ONCE = 8


def _check_path(exchange: Exchange, directories: list[str]) -> None:
    """Raise HttpError if a path lies below the directory of an artifact that is withheld."""
    for count in range(1, len(directories)):
        exchange.check_name(f"{'.'.join(directories[:count])}:{directories[count]}")


def _date_of(document: Document) -> float | None:
    return document.modified_at


def _parse_versions(document: Document) -> list[str]:
    try:
        listed = ElementTree.fromstring(document.body).iterfind(".//{*}versions/{*}version")
    except ElementTree.ParseError:
        raise Invalid(f"{document.url.host} gave metadata that is not valid") from None
    versions = [(each.text or "").strip() for each in listed][-_MAX_VERSIONS:]
    return [each for each in versions if re.fullmatch(_PART, each)]


async def has_dates(upstream: Upstream, wait: Wait) -> bool:
    """Say whether the upstream gives release dates. One that lacks the canary is taken to."""
    try:
        released_at = await upstream.document(_CANARY, "*/*", _date_of, wait)
    except HttpError as refusal:
        if refusal.status == 404:
            return True
        raise
    return released_at is not None and released_at < _AFTER_THE_CANARY


async def _is_offered(upstream: Upstream, exchange: Exchange, directories: list[str]) -> bool:
    """Say whether the version in this directory is old enough. Raise HttpError if it is missing."""
    *_, artifact, version = directories
    path = "/".join([*directories, f"{artifact}-{version}.pom"])
    async with exchange.sandbox.documents:
        released_at = await upstream.document(path, "*/*", _date_of, exchange.wait, None, STALE_S)
    return exchange.offers(released_at)


async def _filtered_metadata(
    upstream: Upstream, exchange: Exchange, directories: list[str]
) -> bytes | None:
    """Return an artifact's metadata with only the versions that are old enough.

    Return None if it lists no version, as that of a group of plugins does not.
    """
    offered = set()

    async def note_if_offered(version: str) -> None:
        if exchange.has_hung_up:
            raise HttpError(408, "the request was given up")
        try:
            if await _is_offered(upstream, exchange, [*directories, version]):
                offered.add(version)
        except HttpError as refusal:
            if refusal.status != 404:
                raise
        exchange.wait.note_progress()

    path = "/".join([*directories, "maven-metadata.xml"])
    async with exchange.sandbox.documents:
        threads = exchange.sandbox.parsing
        versions = await upstream.document(path, "*/*", _parse_versions, exchange.wait, threads)
    if not versions:
        return None
    await for_each(versions, note_if_offered, _DATES_AT_ONCE)
    *group, artifact = directories
    if not (kept := [escape(each) for each in versions if each in offered]):
        raise exchange.withhold(f"{'.'.join(group)}:{artifact}")
    listed = "".join(f"<version>{each}</version>" for each in kept)
    return (
        f"<metadata><groupId>{'.'.join(group)}</groupId><artifactId>{artifact}</artifactId>"
        f"<versioning><latest>{kept[-1]}</latest><release>{kept[-1]}</release>"
        f"<versions>{listed}</versions></versioning></metadata>\n"
    ).encode()


async def serve(upstream: Upstream, exchange: Exchange) -> None:
    """Answer a request for an artifact's metadata, or for a file of one of its versions."""
    path = exchange.path.replace("%2B", "+")
    if not _PATH.fullmatch(path):
        raise HttpError(404, "not found")
    *directories, name = path[1:].split("/")
    metadata = _METADATA.fullmatch(name)
    if not metadata and not (len(directories) > 2 and _FILE_NAME.fullmatch(name)):
        raise HttpError(404, "not found")
    _check_path(exchange, [*directories, name])  # It may yet be a directory, which has a page.
    is_dated = exchange.rule.released_before is not None
    if is_dated and metadata:
        if body := await _filtered_metadata(upstream, exchange, directories):
            if metadata[1]:
                body = hashlib.new(metadata[1], body).hexdigest().encode()
            return await exchange.respond(200, "text/plain" if metadata[1] else "text/xml", body)
    elif is_dated and not await _is_offered(upstream, exchange, directories):
        *group, artifact, version = directories
        raise exchange.withhold(f"{'.'.join(group)}:{artifact}:{version}")
    return await upstream.relay(exchange, upstream.urls[0].join(f".{path}"), is_immutable=True)
