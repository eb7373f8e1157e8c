"""Reads and writes single chunks in the cache's files, and verifies each one that it reads."""

import contextlib
import hashlib
import itertools
import os
import threading
import time
from bisect import bisect_left, bisect_right
from collections import deque

from dsec.dsecd import _native
from dsec.lazyfs.cache import CacheDirectory
from dsec.lazyfs.store.index import ALIGNMENT, Index

_MISSING, _UNUSED, _USED = range(3)
_FULL_PAUSE_S = 0.5
_SWEEP_STEP = 64


class Space:
    """Keeps the cache within its limit. Hold `lock` to use it, or to change a file."""

    def __init__(self, directory: CacheDirectory) -> None:
        self.directory = directory
        self.lock = threading.Lock()
        self.files: deque[ChunkFile] = deque()
        self._reserved_bytes = 0
        self._full_until = 0.0

    def take(self, size: int) -> bool:
        """Reserve `size` bytes of the cache, evicting if need be, and return whether they fit.

        Other processes may write there too, so the cache is measured again after each twentieth of
        its limit.
        """
        if self._reserved_bytes < size and time.monotonic() > self._full_until:
            step = max(size, min(self.directory.limits.most_bytes // 20, 256 << 20))
            available = self.directory.free_space(step)
            self._reserved_bytes = min(step, available + self._evict_chunks(step - available))
            if self._reserved_bytes < size:
                self._full_until = time.monotonic() + _FULL_PAUSE_S
        if self._reserved_bytes < size:
            return False
        self._reserved_bytes -= size
        return True

    def _evict_chunks(self, wanted: int) -> int:
        """Evict chunks of layers that are in use, and return the number of bytes freed.

        This is the clock algorithm: a chunk that has been read is passed over once.
        """
        freed = 0
        longest = max((len(file.index) for file in self.files), default=0)
        for _ in range(2 * (longest // _SWEEP_STEP + 1) * len(self.files)):
            if freed >= wanted:
                break
            freed += self.files[0].sweep()
            self.files.rotate()
        return freed


class ChunkFile:
    """One layer's sparse file in the cache, with a record of which chunks it holds.

    Its methods may be called from any thread, and all but `has` may block.
    """

    def __init__(self, space: Space, index: Index, digest: str) -> None:
        self.index = index
        self.starts = [0, *itertools.accumulate(index.sizes)]
        self.size = self.starts[-1] + -self.starts[-1] % ALIGNMENT
        self.pins = 0
        """While this is not 0, nothing is evicted from the file, and it may exceed the limit."""
        self.write_error: OSError | None = None
        self._space = space
        self._digest = digest
        self._clock_hand = 0
        self._states = bytearray(_MISSING if length else _USED for length in index.lengths)
        self._fd = -1
        self.is_sealed = False
        try:
            self._open()
        except OSError as error:  # a layer can be served with no cache at all
            self.write_error = error
        with space.lock:
            space.files.append(self)

    def _open(self) -> None:
        if (fd := self._space.directory.open_sealed(self._digest)) is not None:
            self._fd = fd
            self.is_sealed = True
        else:
            self._fd, self._path = self._space.directory.open_partial(self._digest)
            os.ftruncate(self._fd, self.size)
        end = 0
        with contextlib.suppress(OSError):  # ENXIO, past the last data
            while True:
                start = os.lseek(self._fd, end, os.SEEK_DATA)
                end = os.lseek(self._fd, start, os.SEEK_HOLE)
                for number in range(
                    bisect_left(self.starts, start), bisect_right(self.starts, end) - 1
                ):
                    self._states[number] = self._states[number] or _UNUSED

    def has(self, number: int) -> bool:
        return self._states[number] != _MISSING

    @property
    def is_complete(self) -> bool:
        return _MISSING not in self._states

    def read(self, number: int, flags: int = 0) -> bytearray | None:
        """Return a chunk, or None if it has been evicted or is damaged.

        With RWF_NOWAIT in `flags`, this may raise BlockingIOError.
        """
        data = bytearray(self.index.sizes[number])
        if not self.index.lengths[number]:
            return data
        try:
            size = os.preadv(self._fd, [data], self.starts[number], flags)
        except OSError:
            size = 0
        if flags and size < len(data):
            raise BlockingIOError
        if hashlib.sha256(data).digest() != self.index.hash(number):
            self._states[number] = _MISSING
            if self.is_sealed:
                with contextlib.suppress(OSError):
                    os.utime(self._fd)  # which breaks the seal
            return None
        if self._states[number]:
            self._states[number] = _USED
        return data

    def write(self, chunks: dict[int, bytes]) -> None:
        """Store chunks by their numbers, and drop any that do not fit in the cache."""
        for number, data in chunks.items():
            with self._space.lock:
                if self.is_sealed or self._fd < 0 or self.has(number):
                    continue
                try:
                    if self._space.take(len(data)) or self._is_pinned(number):
                        self._write(data, self.starts[number])
                        self._states[number] = _UNUSED
                except OSError as error:
                    self.write_error = error

    def _write(self, data: bytes, offset: int) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(self._fd, memoryview(data)[done:], offset + done)

    def _is_pinned(self, number: int) -> bool:
        return bool(self.pins) or number < self.index.metadata_chunks

    def sweep(self) -> int:
        """Evict those of the next few chunks that were not read lately. Return the bytes freed."""
        freed = 0
        for number in range(self._clock_hand, min(self._clock_hand + _SWEEP_STEP, len(self.index))):
            if self.is_sealed or self._is_pinned(number) or not self.index.lengths[number]:
                continue
            if self._states[number] == _USED:
                self._states[number] = _UNUSED
            elif self._states[number] == _UNUSED:
                self._states[number] = _MISSING
                _native.punch_hole(self._fd, self.starts[number], self.index.sizes[number])
                freed += self.index.sizes[number]
        self._clock_hand += _SWEEP_STEP
        if self._clock_hand >= len(self.index):
            self._clock_hand = 0
        return freed

    def seal(self) -> bool:
        """Verify every chunk, seal the file if all are intact, and return whether it is sealed.

        The caller must keep the file pinned meanwhile.
        """
        if self.is_sealed or self._fd < 0:
            return self.is_sealed
        with self._space.lock:
            pass  # an eviction that began before the pin has ended
        sound = [self.read(number) is not None for number in range(len(self.index))]
        with self._space.lock:
            if all(sound) and not self.is_sealed:
                for number, length in enumerate(self.index.lengths):
                    if not length:
                        _native.punch_hole(self._fd, self.starts[number], self.index.sizes[number])
                self._space.directory.seal(self._fd, self._path, self._digest)
                self.is_sealed = True
        return self.is_sealed

    def close(self) -> None:
        with self._space.lock:
            self._space.files.remove(self)
            if self._fd >= 0:
                _native.mark_read(self._fd)
                os.close(self._fd)
                self._fd = -1
