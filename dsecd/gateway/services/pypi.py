"""PyPI's simple index. A file is served only by its project's page, as the rule leaves that."""

import html
import html.parser
import json
import re
import urllib.parse
from typing import NamedTuple

import httpx
import trio

from dsec.dsecd.gateway.services.exchange import Exchange, Refused
from dsec.dsecd.gateway.services.upstream import Document, Outage, Upstream
from dsec.isolation.network.rules import package_name, parse_time

CANARY = "pip/"
_ACCEPT = "application/vnd.pypi.simple.v1+json, text/html;q=0.1"
_PROJECT = r"([A-Za-z0-9][A-Za-z0-9._-]{0,127})"
_KEPT = ("requires-python", "yanked", "core-metadata", "dist-info-metadata", "upload-time")


class _File(NamedTuple):
    name: str
    url: str
    attributes: dict[str, str]

    @property
    def released_at(self) -> float | None:
        return parse_time(self.attributes.get("upload-time"))


class _Anchors(html.parser.HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[dict[str, str]] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and dict(attrs).get("href"):
            self.found.append({name.removeprefix("data-"): value or "" for name, value in attrs})


def _as_attribute(value: object) -> str:
    if isinstance(value, dict):  # of hashes
        name = "sha256" if "sha256" in value else next(iter(value), None)
        return f"{name}={value[name]}" if name else "true"
    return "true" if value is True else str(value)


def _links(document: Document) -> list[dict[str, str]]:
    if "json" not in document.content_type:
        (anchors := _Anchors()).feed(document.body.decode(errors="replace"))
        return anchors.found
    try:
        page = json.loads(document.body)
        links = [{"href": f"{each['name']}/"} for each in page.get("projects", ())[:1]]
        for file in page.get("files", ()):
            digest = f"#{_as_attribute(file['hashes'])}" if file.get("hashes") else ""
            links.append({name: _as_attribute(file[name]) for name in _KEPT if file.get(name)})
            links[-1]["href"] = file["url"].partition("#")[0] + digest
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Outage(f"{document.url.host} gave an index that is not valid") from None
    return links


def _parse(document: Document) -> list[_File]:
    def name_of(link: dict[str, str]) -> str:
        path = re.split("[?#]", link["href"])[0]
        return urllib.parse.unquote(path.rstrip("/").rpartition("/")[2])

    return [
        _File(name_of(link), link["href"], {name: link[name] for name in _KEPT if name in link})
        for link in _links(document)
    ]


async def _files(upstream: Upstream, path: str) -> tuple[httpx.URL, list[_File]]:
    if (document := await upstream.document(path, _ACCEPT)) is None:
        return upstream.urls[0], []
    return document.url, await trio.to_thread.run_sync(_parse, document)


async def has_dates(upstream: Upstream) -> bool:
    files = (await _files(upstream, CANARY))[1]
    for project in [] if files else (await _files(upstream, ""))[1][:1]:
        files = (await _files(upstream, f"{package_name(project.name)}/"))[1]
    return any(each.released_at for each in files)


def _page(project: str, files: list[_File]) -> bytes:
    version = '<meta name="pypi:repository-version" content="1.0">'
    lines = [f"<!DOCTYPE html><html><head>{version}</head><body>"]
    for name, url, attributes in files:
        href = f"/files/{project}/{urllib.parse.quote(name)}" + "".join(url.partition("#")[1:])
        more = "".join(f' data-{key}="{html.escape(value)}"' for key, value in attributes.items())
        lines.append(f'<a href="{html.escape(href)}"{more}>{html.escape(name)}</a><br>')
    return "\n".join([*lines, "</body></html>"]).encode()


async def serve(upstream: Upstream, exchange: Exchange) -> None:
    path = urllib.parse.unquote(exchange.path)
    found = re.fullmatch(rf"/simple/{_PROJECT}/?", path) or re.fullmatch(
        rf"/files/{_PROJECT}/([^/]+)", path
    )
    if not found:
        raise Refused(404, "not found")
    exchange.check_name(project := package_name(found[1]))
    async with exchange.tenant.documents:
        base, files = await _files(upstream, f"{project}/")
        if files and found.lastindex == 1:
            page = _page(project, [each for each in files if exchange.offers(each.released_at)])
            del files
            return await exchange.respond(200, "text/html; charset=utf-8", page)
        name = path.rpartition("/")[2]
        file = next((each for each in files if name in (each.name, f"{each.name}.metadata")), None)
        del files
    if file is None:
        raise Refused(404, "not found")
    if not exchange.offers(file.released_at):
        raise exchange.withhold(file.name)
    url = base.join(re.sub("(?=[?#]|$)", name.removeprefix(file.name), file.url, count=1))
    return await upstream.relay(exchange, url, is_known=name == file.name)
