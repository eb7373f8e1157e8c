"""Serves PyPI's simple index.

A file is served only if its project's page lists it, and the sandbox's rule allows it.
"""

import functools
import html
import html.parser
import json
import re
import urllib.parse
from typing import NamedTuple

import httpx
import trio

from dsec.dsecd.gateway.services.client import Document, Invalid
from dsec.dsecd.gateway.services.exchange import Exchange
from dsec.dsecd.gateway.services.health import Canary
from dsec.dsecd.gateway.services.transfers import Digest
from dsec.dsecd.gateway.services.upstream import Upstream
from dsec.dsecd.gateway.shared import SERVICE_DOMAIN
from dsec.dsecd.gateway.waits import Wait
from dsec.isolation.network.rules import package_name, parse_time
from libdsec.http_server import HttpError

_ACCEPT = "application/vnd.pypi.simple.v1+json, text/html;q=0.1"
_PROJECT = r"([A-Za-z0-9][A-Za-z0-9._-]{0,127})"
_PAGE = re.compile(rf"(?:/[^/]+)*/simple/{_PROJECT}/?")
_RELEASE = re.compile(rf"/pypi/{_PROJECT}/([^/]+)/json")
_OWN_FILE = re.compile(rf"/files/{_PROJECT}/([^/]+)")
_WHEEL = re.compile(r"(\w[\w.]{0,127})-([^-/]+)-[^/]+\.whl(?:\.metadata)?", re.ASCII)
_SOURCE_ARCHIVE = re.compile(
    r"(\w[\w.-]{0,127}?)-([0-9]+(?:[.!][^/]*?)?)\.(?:tar\.gz|tar\.bz2|tgz|zip)", re.ASCII
)
_ATTRIBUTES = ("requires-python", "yanked", "core-metadata", "dist-info-metadata", "upload-time")


class _File(NamedTuple):
    name: str
    url: str
    released_at: float | None
    anchor: bytes
    """Its line on the project's page, with a link that leads back to this service."""

    @property
    def digest(self) -> Digest | None:
        algorithm, _, hexadecimal = self.url.partition("#")[2].partition("=")
        return Digest.if_known(algorithm, hexadecimal)


class _Project(NamedTuple):
    base: httpx.URL
    """The URL that its files' links are relative to."""
    files: dict[str, _File]


class _Anchors(html.parser.HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[dict[str, str]] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and dict(attrs).get("href"):
            self.found.append({name.removeprefix("data-"): value or "" for name, value in attrs})


def _as_attribute(value: object) -> str:
    """Return a value of the JSON index in the form that the HTML index gives it."""
    if isinstance(value, dict):  # of hashes
        name = "sha256" if "sha256" in value else next(iter(value), None)
        return f"{name}={value[name]}" if name else "true"
    return "true" if value is True else str(value)


def _links(document: Document) -> list[dict[str, str]]:
    """Return the attributes of each link on a page, whether that is in HTML or in JSON."""
    if "json" not in document.content_type:
        anchors = _Anchors()
        anchors.feed(document.body.decode(errors="replace"))
        return anchors.found
    try:
        page = json.loads(document.body)
        links = [{"href": f"{each['name']}/"} for each in page.get("projects", ())[:1]]
        for file in page.get("files", ()):
            digest = f"#{_as_attribute(file['hashes'])}" if file.get("hashes") else ""
            links.append(
                {name: _as_attribute(file[name]) for name in _ATTRIBUTES if file.get(name)}
            )
            links[-1]["href"] = file["url"].partition("#")[0] + digest
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Invalid(f"{document.url.host} gave an index that is not valid") from None
    return links


def _file(project: str, link: dict[str, str]) -> _File:
    url = link["href"]
    path = re.split("[?#]", url)[0]
    name = urllib.parse.unquote(path.rstrip("/").rpartition("/")[2])
    href = f"/files/{project}/{urllib.parse.quote(name)}" + "".join(url.partition("#")[1:])
    more = "".join(f' data-{key}="{html.escape(link[key])}"' for key in _ATTRIBUTES if key in link)
    anchor = f'<a href="{html.escape(href)}"{more}>{html.escape(name)}</a><br>'
    return _File(name, url, parse_time(link.get("upload-time")), anchor.encode(errors="replace"))


def _parse(project: str, document: Document) -> _Project:
    if not (links := _links(document)):
        raise Invalid(f"{document.url.host} gave a page that lists no file")
    files: dict[str, _File] = {}
    for link in links:
        file = _file(project, link)
        files.setdefault(file.name, file)
    return _Project(document.url, files)


async def _read_project(
    upstream: Upstream, project: str, wait: Wait, threads: trio.CapacityLimiter | None = None
) -> _Project:
    """Return a project's page. With an empty name, that is the list of projects."""
    path = f"{project}/" if project else ""
    return await upstream.document(path, _ACCEPT, functools.partial(_parse, project), wait, threads)


def _last_file(document: Document) -> str | None:
    links = _links(document)
    return links[-1]["href"] if links else None


CANARY = Canary("pip/", _ACCEPT, _last_file)


async def has_dates(upstream: Upstream, wait: Wait) -> bool:
    """Say whether the index gives upload times, judging by the canary or by its first project."""

    async def files_of(project: str) -> list[_File]:
        try:
            return [*(await _read_project(upstream, project, wait)).files.values()]
        except HttpError as refusal:
            if refusal.status == 404:
                return []
            raise

    files = await files_of(CANARY.path.rstrip("/"))
    if not files and (projects := await files_of("")):
        files = await files_of(package_name(projects[0].name))
    return any(each.released_at for each in files)


def _page(exchange: Exchange, project: _Project) -> bytes:
    """Return a project's page in HTML, with the files that the sandbox's rule allows."""
    version = b'<meta name="pypi:repository-version" content="1.0">'
    lines = [b"<!DOCTYPE html><html><head>%s</head><body>" % version]
    lines += (each.anchor for each in project.files.values() if exchange.offers(each.released_at))
    return b"\n".join([*lines, b"</body></html>"])


def _project_and_version(file_name: str) -> re.Match[str] | None:
    return _WHEEL.fullmatch(file_name) or _SOURCE_ARCHIVE.fullmatch(file_name)


def _release(exchange: Exchange, name: str, project: _Project, version: str) -> bytes:
    """Return the part of PyPI's JSON API by which Poetry finds the files of a locked version."""
    files = [
        {
            "filename": each.name,
            "packagetype": "bdist_wheel" if each.name.endswith(".whl") else "sdist",
            "url": f"http://{exchange.service}{SERVICE_DOMAIN}/files/{name}/{each.name}",
            "digests": dict([each.digest]) if each.digest else {},
            "yanked": False,
            "yanked_reason": None,
        }
        for each in project.files.values()
        if (found := _project_and_version(each.name))
        and found[2] == version
        and exchange.offers(each.released_at)
    ]
    if not files:
        raise HttpError(404, "not found")
    return json.dumps({"urls": files}).encode()


def _project_in(path: str) -> str:
    """Return the project that a path is about. A lock file may give a file any directory."""
    for route in (_PAGE, _RELEASE, _OWN_FILE):
        if found := route.fullmatch(path):
            return package_name(found[1])
    if found := _project_and_version(path.rpartition("/")[2]):
        return package_name(found[1])
    raise HttpError(404, "not found")


async def serve(upstream: Upstream, exchange: Exchange) -> None:
    """Answer a request for a project's page, for one of its files, or for a file's metadata."""
    path = urllib.parse.unquote(exchange.path)
    project_name = _project_in(path)
    exchange.check_name(project_name)
    async with exchange.sandbox.documents:
        project = await _read_project(
            upstream, project_name, exchange.wait, exchange.sandbox.parsing
        )
        if release := _RELEASE.fullmatch(path):
            body = _release(exchange, project_name, project, release[2])
            del project
            return await exchange.respond(200, "application/json", body)
        if _PAGE.fullmatch(path):
            page = _page(exchange, project)
            del project  # the cache may drop it, while the sandbox reads slowly
            return await exchange.respond(200, "text/html; charset=utf-8", page)
        name = path.rpartition("/")[2]
        base = project.base
        file = project.files.get(name) or project.files.get(name.removesuffix(".metadata"))
        del project
    if file is None:
        raise HttpError(404, "not found")
    if not exchange.offers(file.released_at):
        raise exchange.withhold(file.name)
    suffix = name.removeprefix(file.name)  # ".metadata" or nothing, to go before any query
    url = base.join(re.sub("(?=[?#]|$)", suffix, file.url, count=1))
    if name != file.name:  # the index may not offer the metadata
        return await upstream.relay(exchange, url, is_immutable=True)
    return await upstream.relay(
        exchange, url, is_offered=True, is_immutable=True, digest=file.digest
    )
