"""Keeps an upstream's index pages in their parsed form."""

import contextlib
import time
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import trio

_CAPACITY_BYTES = 256 << 20
_ENTRY_OVERHEAD_BYTES = 1024
_FRESH_S = 60
_STALE_S = 3600

Key = tuple[str, str]
"""A document's path, and the media types that were asked for."""


class CachedDocument(NamedTuple):
    """What was parsed from a document. All sandboxes share it, so none may change it."""

    parsed: Any
    size: int
    fetched_at: float

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() - self.fetched_at <= _FRESH_S


class DocumentCache:
    """The documents of one upstream, and the fetches of them that are under way."""

    def __init__(self) -> None:
        self._documents: OrderedDict[Key, CachedDocument] = OrderedDict()
        self._used = 0
        self._fetches: dict[Key, trio.Event] = {}

    async def find(self, key: Key) -> CachedDocument | None:
        """Return a copy from the last hour. Unless that is fresh, wait for any fetch under way."""
        found = self._documents.get(key)
        if not (found and found.is_fresh) and key in self._fetches:
            await self._fetches[key].wait()
            found = self._documents.get(key)
        return found if found and time.monotonic() - found.fetched_at <= _STALE_S else None

    @contextlib.contextmanager
    def fetching(self, key: Key) -> Iterator[None]:
        """Have others who want the document wait until the block has ended."""
        ended = trio.Event()
        self._fetches.setdefault(key, ended)
        try:
            yield
        finally:
            ended.set()
            if self._fetches.get(key) is ended:
                del self._fetches[key]

    def add(self, key: Key, document: CachedDocument) -> None:
        if earlier := self._documents.pop(key, None):
            self._used -= earlier.size + _ENTRY_OVERHEAD_BYTES
        self._documents[key] = document
        self._used += document.size + _ENTRY_OVERHEAD_BYTES
        while self._used > _CAPACITY_BYTES:
            _, oldest = self._documents.popitem(last=False)
            self._used -= oldest.size + _ENTRY_OVERHEAD_BYTES
