"""Keeps an upstream's index pages in their parsed form."""

import contextlib
import time
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import trio

from dsec.dsecd.gateway.services.client import Failure

_CAPACITY_BYTES = 256 << 20
_ENTRY_OVERHEAD_BYTES = 1024
FRESH_S = 60
STALE_S = 3600

Key = tuple[str, str]
"""A document's path, and the media types that were asked for."""


class CachedDocument(NamedTuple):
    """What was parsed from a document. All sandboxes share it, so none may change it."""

    parsed: Any
    size: int
    fetched_at: float

    @property
    def age_s(self) -> float:
        return time.monotonic() - self.fetched_at


@dataclass
class _Fetch:
    ended: trio.Event = field(default_factory=trio.Event)
    has_failed: bool = False


class DocumentCache:
    """The documents of one upstream, and the fetches of them that are under way."""

    def __init__(self) -> None:
        self._documents: OrderedDict[Key, CachedDocument] = OrderedDict()
        self._used = 0
        self._fetches: dict[Key, _Fetch] = {}

    def get(self, key: Key, most_age_s: float = STALE_S) -> CachedDocument | None:
        found = self._documents.get(key)
        return found if found and found.age_s <= most_age_s else None

    async def find(self, key: Key, fresh_s: float) -> CachedDocument | None:
        """Return a copy that is fresh, after waiting for any fetch that is under way.

        If that fetch fails, a stale copy will do.
        """
        if (found := self.get(key, fresh_s)) or not (fetch := self._fetches.get(key)):
            return found
        await fetch.ended.wait()
        return self.get(key, STALE_S if fetch.has_failed else fresh_s)

    @contextlib.contextmanager
    def fetching(self, key: Key) -> Iterator[None]:
        """Have others who want the document wait until the block has ended."""
        fetch = _Fetch()
        self._fetches.setdefault(key, fetch)
        try:
            yield
        except Failure:
            fetch.has_failed = True
            raise
        finally:
            fetch.ended.set()
            if self._fetches.get(key) is fetch:
                del self._fetches[key]

    def add(self, key: Key, document: CachedDocument) -> None:
        if earlier := self._documents.pop(key, None):
            self._used -= earlier.size + _ENTRY_OVERHEAD_BYTES
        self._documents[key] = document
        self._used += document.size + _ENTRY_OVERHEAD_BYTES
        while self._used > _CAPACITY_BYTES:
            _, oldest = self._documents.popitem(last=False)
            self._used -= oldest.size + _ENTRY_OVERHEAD_BYTES
