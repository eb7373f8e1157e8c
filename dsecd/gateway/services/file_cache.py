"""Keeps the upstreams' files in memory, and downloads each once however many sandboxes ask.

A download runs apart from its readers, so a sandbox that reads slowly holds up no other. It makes
one attempt. If that fails, each reader goes on by itself, and so decides whose fault that was.
"""

import contextlib
import mmap
import time
from collections import OrderedDict
from collections.abc import Hashable, Iterator

import trio

from dsec.dsecd.gateway.services.client import Head

_LEAST_COUNTED_BYTES = 64 << 10
"""A smaller file counts as this size, which bounds the number of files and of memory mappings."""


class CachedFile:
    """A file that is being downloaded, or has been. Its readers see its bytes as they arrive."""

    def __init__(self, expires_at: float) -> None:
        self.expires_at = expires_at
        self.head: Head | None = None
        """The status and the headers of the upstream's response, once it has been accepted."""
        self.content = memoryview(b"")
        self.readable = 0
        """How many bytes of `content` may be passed on."""
        self.is_whole = False
        self.has_failed = False
        self.readers = 0
        self.counted_bytes = 0
        self.download_scope = trio.CancelScope()
        self._changed = trio.Event()

    async def wait_for_a_change(self) -> None:
        await self._changed.wait()

    def wake_readers(self) -> None:
        self._changed.set()
        self._changed = trio.Event()


class FileCache:
    """The files of all services, which together take at most `capacity` bytes.

    A file that someone is reading is never dropped. If those fill the cache, it takes no new one.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._used = 0
        self._files: OrderedDict[Hashable, CachedFile] = OrderedDict()
        """The one that was asked for longest ago comes first."""

    @property
    def is_on(self) -> bool:
        return self._capacity > 0

    @contextlib.contextmanager
    def reading(self, key: Hashable, life_s: float) -> Iterator[tuple[CachedFile, bool]]:
        """Yield a file, and whether it is new, in which case the caller starts its download.

        A new file is served for `life_s`. A download is cancelled when its last reader has left.
        """
        now = time.monotonic()
        file = self._files.get(key)
        if file and (file.has_failed or file.expires_at < now):
            self._drop(key, file)
            file = None
        is_new = file is None
        if file is None:
            file = self._files[key] = CachedFile(now + life_s)
        self._files.move_to_end(key)
        file.readers += 1
        try:
            yield file, is_new
        finally:
            file.readers -= 1
            if not file.readers and not (file.is_whole and self._files.get(key) is file):
                file.download_scope.cancel()
                self._drop(key, file)

    def _drop(self, key: Hashable, file: CachedFile) -> None:
        """Offer a file to no more readers. It is counted until its present ones have left."""
        if self._files.get(key) is file:
            del self._files[key]
        if not file.readers:
            self._used -= file.counted_bytes
            file.counted_bytes = 0

    def allocate(self, file: CachedFile, size: int) -> bool:
        """Give a file memory for its content, and return whether there was any to give."""
        needed = max(size, _LEAST_COUNTED_BYTES)
        if not file.readers or needed > self._capacity // 2:
            return False
        unread = []
        lacking = self._used + needed - self._capacity
        for key, each in self._files.items():
            if lacking <= 0:
                break
            if not each.readers:
                unread.append((key, each))
                lacking -= each.counted_bytes
        if lacking > 0:
            return False
        for key, each in unread:
            self._drop(key, each)
        # A mapping takes its pages only as they are written, and gives all of them back.
        file.content = memoryview(mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE))[:size]
        file.counted_bytes = needed
        self._used += needed
        return True
