"""Keeps the index of a conda channel in a compact form, from which any rule's view is made quickly.

A large channel's index has most of a million records, in hundreds of megabytes of JSON. To parse
that in one call would stall the gateway for seconds, so it is read a record at a time.
"""

import io
import json
import math
import re
import sys
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import zstandard

from dsec.dsecd.gateway.services.client import Document, Invalid
from dsec.isolation.network.rules import package_name

SECTIONS = ("packages", "packages.conda")
_RECORDS_IN_A_BLOCK = 2000
_WINDOW = 4 << 20
_MAX_TEXT = 2 << 30
_LATEST_SECONDS = 253402300799
"""A larger timestamp is in milliseconds."""
_SPACE = re.compile(r"\s*")


def package_of(file_name: str) -> str:
    """Return the name of the package in a file that is called NAME-VERSION-BUILD.SUFFIX."""
    return file_name.rsplit("-", 2)[0]


class _Scanner:
    """Reads the members of JSON objects from a stream of text."""

    def __init__(self, stream: io.TextIOBase) -> None:
        self._stream = stream
        self._decode = json.JSONDecoder().raw_decode
        self._text = ""
        self._at = self._total = 0

    def _read_more(self) -> bool:
        more = self._stream.read(max(_WINDOW, len(self._text) - self._at))
        self._total += len(more)
        if self._total > _MAX_TEXT:
            raise ValueError("it is too large")
        self._text = self._text[self._at :] + more
        self._at = 0
        return bool(more)

    def _peek(self) -> str:
        """Skip any space, and return the next character."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space
            self._at = space.end()
            # Reading ahead keeps a number from being cut at the end of the window.
            if len(self._text) - self._at > 64 or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self, *expected: str) -> str:
        if (found := self._peek()) not in expected:
            raise ValueError("it is not JSON")
        self._at += 1
        return found

    def value(self) -> tuple[Any, str]:
        """Read the next value, and return it with its text."""
        self._peek()
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except ValueError:
                if not self._read_more():
                    raise
            else:
                start, self._at = self._at, end
                return value, self._text[start:end]

    def keys(self) -> Iterator[str]:
        """Yield each key of the next object. The caller has to read each one's value."""
        self._take("{")
        separator = self._take("}") if self._peek() == "}" else ","
        while separator == ",":
            key = str(self.value()[0])
            self._take(":")
            yield key
            separator = self._take(",", "}")


class Block(NamedTuple):
    """Some records of one section, one on each line, with each one's package and date."""

    compressed: bytes
    packages: list[str]
    dates: "array[float]"

    def select(self, withheld: frozenset[str], before: float | None) -> bytes:
        """Return, as members of a JSON object, the records that a rule allows."""
        lines = zstandard.ZstdDecompressor().decompress(self.compressed).split(b"\n")
        return b",".join(
            line
            for line, package, date in zip(lines, self.packages, self.dates, strict=True)
            if package not in withheld and (before is None or date < before)
        )


class Repodata:
    """The index of one platform of one channel. Making it may raise Invalid."""

    def __init__(self, document: Document) -> None:
        self.blocks: dict[str, list[Block]] = {section: [] for section in SECTIONS}
        self._dates = defaultdict[str, bytearray](bytearray)
        """For each package, a line with the name and the date of each of its files."""
        stream: Any = io.BytesIO(document.body)
        if document.body.startswith(zstandard.FRAME_HEADER):
            stream = zstandard.ZstdDecompressor().stream_reader(stream, read_across_frames=True)
        scanner = _Scanner(io.TextIOWrapper(stream, "utf-8"))
        try:
            for key in scanner.keys():  # noqa: SIM118
                if key in SECTIONS:
                    self._read_section(scanner, self.blocks[key].append)
                else:
                    scanner.value()
        except (ValueError, TypeError, AttributeError, RecursionError, zstandard.ZstdError):
            raise Invalid(f"{document.url.host} gave an index that is not valid") from None

    def _read_section(self, scanner: _Scanner, add: Callable[[Block], None]) -> None:
        compress = zstandard.ZstdCompressor(level=1).compress
        lines: list[str] = []
        packages: list[str] = []
        dates = array("d")
        for file_name in scanner.keys():  # noqa: SIM118
            record, text = scanner.value()
            date = float(record.get("timestamp") or math.inf)
            date = date / 1000 if date > _LATEST_SECONDS else date
            package = sys.intern(package_name(package_of(file_name)))
            lines.append(f"{json.dumps(file_name)}:{text}".replace("\n", " "))
            packages.append(package)
            dates.append(date)
            self._dates[package] += f"\n{file_name} {date} ".encode(errors="replace")
            if len(lines) == _RECORDS_IN_A_BLOCK:
                add(Block(compress("\n".join(lines).encode()), packages, dates))
                lines, packages, dates = [], [], array("d")
        if lines:
            add(Block(compress("\n".join(lines).encode()), packages, dates))

    def size(self) -> int:
        """Return about how much memory it takes."""
        blocks = [block for section in self.blocks.values() for block in section]
        of_blocks = sum(len(each.compressed) + 16 * len(each.packages) for each in blocks)
        return of_blocks + sum(map(len, self._dates.values()))

    def date_of(self, file_name: str) -> float | None:
        """Return when a file was built, or None if it is not listed. No date gives infinity."""
        listed = self._dates.get(package_name(package_of(file_name)), b"")
        _, is_listed, rest = listed.partition(f"\n{file_name} ".encode())
        return float(rest.partition(b" ")[0]) if is_listed else None
