"""Reads apt's sources, and tells a distribution's archive from a vendor's that has its name.

Many vendors' archives, and all PPAs, have a URL that ends in `ubuntu` or `debian`, as that of a
distribution's mirror does. Such an archive can stand in for no other.
"""

import itertools
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dsec.dsecd.gateway.shared import archive_name, is_ppa, upstream_of_archive

_DISTRIBUTIONS = ("debian", "ubuntu")
_COMPONENTS = {
    *("main", "contrib", "non-free", "non-free-firmware"),
    *("restricted", "universe", "multiverse"),
}
_DISTRIBUTIONS_KEY = re.compile(r"(debian|ubuntu)-(archive|keyring|master)")
_URL = re.compile(r"http://[a-z0-9.-]{1,253}(?:/[!-~]{0,256})?")
_ONE_LINE = re.compile(r"[#\s]*+deb(?:-src)?\s++(?:\[([^]]*+)\]\s*+)?(\S++)\s++\S++(.*)")
_MAX_SOURCES = 256
_FIELD = re.compile(r"(?m)^([A-Za-z-]+):(.*(?:\n[ \t].*)*)")


class Source(NamedTuple):
    """An archive that apt has been told of, with what else is known of it."""

    url: str
    components: frozenset[str] = frozenset()
    """A flat archive has none."""
    has_own_key: bool = False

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
        has_own_components = bool(self.components) and not self.components & _COMPONENTS
        return is_ppa(self.host) or self.has_own_key or has_own_components


def _is_own_key(signed_by: str) -> bool:
    return bool(signed_by) and not _DISTRIBUTIONS_KEY.search(signed_by)


def _components_in(text: str) -> frozenset[str]:
    return frozenset(text.partition("#")[0].split(maxsplit=16)[:16])


def _sources_in_paragraph(paragraph: str) -> Iterator[Source]:
    fields = {name.lower(): value.strip() for name, value in _FIELD.findall(paragraph)}
    if "uris" in fields:  # the deb822 format
        components = _components_in(fields.get("components", ""))
        has_own_key = _is_own_key(fields.get("signed-by", ""))
        for url in _URL.findall(fields["uris"]):
            yield Source(url, components, has_own_key)
        return
    # A line that is commented out counts too, since a task's setup may turn it on.
    for line in paragraph.splitlines():
        if (entry := _ONE_LINE.match(line)) and (url := _URL.search(entry[2])):
            key = re.search(r"signed-by=(\S+)", entry[1] or "")
            yield Source(url[0], _components_in(entry[3]), _is_own_key(key[1] if key else ""))


def parse(content: bytes) -> list[Source]:
    """Return the first `http` sources in files of either format, between which lie zero bytes.

    An agent may have written the files, so this takes no more than linear time.
    """
    paragraphs = re.split(r"\0+|\n[ \t\r]*\n", content.decode("latin-1"))
    found = (_sources_in_paragraph(each) for each in paragraphs if "http://" in each)
    return [*itertools.islice(itertools.chain.from_iterable(found), _MAX_SOURCES)]


class Archives:
    """The upstreams of an apt service, which say whether a sandbox's source can be served."""

    def __init__(self, upstreams: Sequence[Source]) -> None:
        self._vendors = [each.url for each in upstreams if each.is_a_vendors]
        self._mirrors = [each.url for each in upstreams if not each.is_a_vendors]
        self.urls = self._mirrors + self._vendors
        """The gateway takes the first that has the name of the archive which was asked for."""

    def serves(self, source: Source) -> bool:
        """Say whether a source is one of the upstreams, or an archive that one of them mirrors."""

        def is_among(urls: list[str], *, may_be_mirrored: bool) -> bool:
            number = upstream_of_archive(
                urls, source.host, source.path, may_be_mirrored=may_be_mirrored
            )
            return number is not None

        if is_among(self._vendors, may_be_mirrored=False):
            return True
        may_be_mirrored = bool(source.components) and not source.is_a_vendors
        return is_among(self._mirrors, may_be_mirrored=may_be_mirrored)
