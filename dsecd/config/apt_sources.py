"""Reads apt's sources, and tells a distribution's archive from a vendor's that has its name.

Many vendors' archives, and all PPAs, have a URL that ends in `ubuntu` or `debian`, as that of a
distribution's mirror does. Such an archive can stand in for no other.
"""

import re
import urllib.parse
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dsec.dsecd.gateway.shared import archive_name, upstream_of_archive

_DISTRIBUTIONS = ("debian", "ubuntu")
_COMPONENTS = {
    *("main", "contrib", "non-free", "non-free-firmware"),
    *("restricted", "universe", "multiverse"),
}
_DISTRIBUTIONS_KEY = re.compile(r"(debian|ubuntu)-(archive|keyring|master)")
_URL = re.compile(r"http://[a-z0-9.-]{1,253}(?:/[!-~]{0,256})?")
_ONE_LINE = re.compile(r"deb(?:-src)?[ \t]+(?:\[([^]]*)\][ \t]*)?(\S+)[ \t]+\S+(.*)")
_FIELD = re.compile(r"(?m)^([A-Za-z-]+):(.*(?:\n[ \t].*)*)")


class Source(NamedTuple):
    """An archive that apt has been told of, with what else is known of it."""

    url: str
    components: frozenset[str] = frozenset()
    signed_by: str = ""

    @property
    def host(self) -> str:
        return urllib.parse.urlsplit(self.url).hostname or ""

    @property
    def path(self) -> str:
        return urllib.parse.urlsplit(self.url).path

    @property
    def is_a_vendors(self) -> bool:
        """Whether it has a distribution's name, but is not that distribution's own archive."""
        if archive_name(self.path) not in _DISTRIBUTIONS:
            return False
        is_ppa = self.host.startswith("ppa.")
        has_own_key = bool(self.signed_by) and not _DISTRIBUTIONS_KEY.search(self.signed_by)
        has_own_components = bool(self.components) and not self.components & _COMPONENTS
        return is_ppa or has_own_key or has_own_components


def _sources_in_paragraph(paragraph: str) -> Iterator[Source]:
    fields = {name.lower(): value.strip() for name, value in _FIELD.findall(paragraph)}
    if "uris" in fields:  # the deb822 format
        components = frozenset(fields.get("components", "").split())
        for url in _URL.findall(fields["uris"]):
            yield Source(url, components, fields.get("signed-by", ""))
        return
    # A line that is commented out counts too, since a task's setup may turn it on.
    for line in paragraph.splitlines():
        if (entry := _ONE_LINE.search(line)) and (url := _URL.search(entry[2])):
            key = re.search(r"signed-by=(\S+)", entry[1] or "")
            components = frozenset(entry[3].partition("#")[0].split())
            yield Source(url[0], components, key[1] if key else "")


def parse(content: bytes) -> list[Source]:
    """Return the `http` sources in files of either format. Zero bytes lie between the files."""
    paragraphs = re.split(r"\0+|\n[ \t\r]*\n", content.decode("latin-1"))
    return [source for each in paragraphs for source in _sources_in_paragraph(each)]


class Archives:
    """The upstreams of an apt service, which say whether a sandbox's source can be served."""

    def __init__(self, upstreams: Iterable[Source]) -> None:
        ordered = sorted(upstreams, key=lambda each: each.path.strip("/").count("/"))
        self._vendors = [each.url for each in ordered if each.is_a_vendors]
        self._mirrors = [each.url for each in ordered if not each.is_a_vendors]
        self.urls = self._mirrors + self._vendors
        """The gateway takes the first that has the name of the archive which was asked for."""

    def serves(self, source: Source) -> bool:
        """Say whether a source is one of the upstreams, or an archive that one of them mirrors."""
        for is_exact, urls in ((True, self.urls), (False, self._mirrors)):
            if upstream_of_archive(urls, source.host, source.path, is_exact=is_exact) is not None:
                return is_exact or not source.is_a_vendors
        return False
