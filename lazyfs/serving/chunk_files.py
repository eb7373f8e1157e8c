"""Reads and writes single chunks in the cache's files, and knows which have been verified.

A partial file ends with one byte for each chunk, which is its state. Those bytes count only while
the file has the cache's stamp, which a reboot or anyone else's write undoes. Otherwise every chunk
is compared with its hash at its first read.
"""

import contextlib
import hashlib
import itertools
import mmap
import os
import threading
from array import array
from bisect import bisect_left, bisect_right
from concurrent.futures import ThreadPoolExecutor

from dsec.dsecd import _native
from dsec.dsecd._native import ffi, lib
from dsec.lazyfs.serving.space import SWEEP_STEP, Space
from dsec.lazyfs.store.index import ALIGNMENT, Index

_MISSING: int = lib.CHUNK_MISSING
_UNCHECKED: int = lib.CHUNK_UNCHECKED
_VERIFIED: int = lib.CHUNK_VERIFIED
_USED: int = lib.CHUNK_USED
_ZEROS: int = lib.CHUNK_ZEROS
_FIRST_READS_BYTES: int = 2 * 8 * lib.MAX_RECORDED_READS


class ChunkFile:
    """One layer's sparse file in the cache, with a record of which chunks it holds.

    Its methods may be called from any thread. Those that read or change the file may block.
    """

    def __init__(self, space: Space, index: Index, digest: str) -> None:
        self.index = index
        self.starts = array("Q", [0, *itertools.accumulate(index.sizes)])
        self.size = self.starts[-1] + -self.starts[-1] % ALIGNMENT
        self.pins = 0
        """While this is not 0, nothing is evicted from the file, and it may exceed the limit."""
        self.write_error: OSError | None = None
        self.is_sealed = False
        self.ranks = array("I", [0]) * len(index)
        """For each chunk of content, its place in the order of first reads. 0 is unread."""
        # A mapping takes memory only where it is written.
        self._first_reads = ffi.from_buffer("uint64_t[]", mmap.mmap(-1, _FIRST_READS_BYTES))
        self._space = space
        self._digest = digest
        self._clock_hand = 0
        self._states = bytearray(_MISSING if length else _ZEROS for length in index.lengths)
        self._lock = threading.Lock()
        """This is held to change the file. A holder must not call `space`, which calls `sweep`."""
        self._fd = -1
        try:
            self._open()
        except OSError as error:  # a layer can be served with no cache at all
            self.write_error = error
        fields = {
            "fd": self._fd,
            "size": self.size,
            "chunks": len(index),
            "metadata_chunks": index.metadata_chunks,
            "starts": ffi.from_buffer("uint64_t[]", self.starts),
            "states": ffi.from_buffer("uint8_t[]", self._states),
            "ranks": ffi.from_buffer("uint32_t[]", self.ranks),
            "first_reads": self._first_reads,
        }
        self._served = ffi.new("struct served_layer *", fields)
        self.handle = int(ffi.cast("uintptr_t", self._served))
        """The FUSE file handle, by which the threads that answer reads find this file."""
        space.add(self)

    def _open(self) -> None:
        directory = self._space.directory
        if (fd := directory.open_sealed(self._digest)) is not None:
            self._fd = fd
            self.is_sealed = True
            self._states[:] = bytes(state or _VERIFIED for state in self._states)
            return
        self._fd, self._path = directory.open_partial(self._digest)
        saved = os.pread(self._fd, len(self.index), self.size)
        if directory.has_stamp(self._fd) and len(saved) == len(self.index):
            self._states[:] = saved
        else:
            self._find_data()
            self._save_states(range(len(self.index)))

    def _find_data(self) -> None:
        """Mark as unchecked every chunk for which the file has no hole."""
        os.ftruncate(self._fd, self.size)
        end = 0
        with contextlib.suppress(OSError):  # ENXIO, past the last data
            while True:
                start = os.lseek(self._fd, end, os.SEEK_DATA)
                end = os.lseek(self._fd, start, os.SEEK_HOLE)
                for number in range(
                    bisect_left(self.starts, start), bisect_right(self.starts, end) - 1
                ):
                    self._states[number] = self._states[number] or _UNCHECKED

    def _save_states(self, numbers: range) -> None:
        self._write(self._states[numbers.start : numbers.stop], self.size + numbers.start)
        self._space.directory.stamp(self._fd)

    def _distrust_if_changed(self) -> None:
        """Have every chunk checked again if someone else has written to the file."""
        if not self._space.directory.has_stamp(self._fd):
            for number, state in enumerate(self._states):
                if state in (_VERIFIED, _USED):
                    self._states[number] = _UNCHECKED
            self._save_states(range(len(self.index)))

    def has(self, number: int) -> bool:
        return self._states[number] != _MISSING

    @property
    def is_complete(self) -> bool:
        return _MISSING not in self._states

    @property
    def missing_share(self) -> float:
        """The share of the chunks that the file lacks, among those that are not zeros."""
        stored = len(self._states) - self._states.count(_ZEROS)
        return self._states.count(_MISSING) / stored

    def first_reads(self) -> list[tuple[int, int]]:
        """Return the offset and the size of each of the first reads of files' content."""
        count = min(self._served.read_count, lib.MAX_RECORDED_READS)
        numbers = ffi.unpack(self._first_reads, 2 * count)
        return [read for read in zip(numbers[::2], numbers[1::2], strict=True) if read[1]]

    def read(self, number: int, flags: int = 0) -> bytearray | None:
        """Return a chunk after verifying it, or None if it has been evicted or is damaged.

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
            lib.chunk_evict(self._served, number)
            if self.is_sealed:
                with contextlib.suppress(OSError):
                    os.utime(self._fd)  # which breaks the seal
            return None
        for state in (_UNCHECKED, _VERIFIED):
            lib.chunk_change_state(self._served, number, state, _USED)
        return data

    def write(self, chunks: dict[int, bytes]) -> None:
        """Store verified chunks by their numbers, and drop any that do not fit in the cache."""
        if self.is_sealed or self._fd < 0:
            return
        fitting = {}
        try:
            for number, data in chunks.items():
                if not self.has(number) and self._space.take(len(data), self._is_pinned(number)):
                    fitting[number] = data
            if fitting:
                self._write_chunks(fitting)
        except OSError as error:
            self.write_error = error
        finally:
            self._space.note_written(sum(map(len, fitting.values())))

    def _write_chunks(self, chunks: dict[int, bytes]) -> None:
        with self._lock:
            if self.is_sealed or self._fd < 0:
                return
            self._distrust_if_changed()
            # A write undoes the stamp. So if this is cut short, the saved states do not count.
            for number, data in chunks.items():
                self._write(data, self.starts[number])
                self._states[number] = _VERIFIED
            self._save_states(range(min(chunks), max(chunks) + 1))

    def _write(self, data: bytes | bytearray, offset: int) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(self._fd, memoryview(data)[done:], offset + done)

    def _is_pinned(self, number: int) -> bool:
        return bool(self.pins) or number < self.index.metadata_chunks

    def sweep(self) -> int:
        """Evict those of the next few chunks that were not read lately. Return the bytes freed."""
        numbers = range(self._clock_hand, min(self._clock_hand + SWEEP_STEP, len(self.index)))
        self._clock_hand = numbers.stop % len(self.index)
        with self._lock:
            if self.is_sealed or self._fd < 0:
                return 0
            if not self._space.directory.has_stamp(self._fd):  # as on a disk that is full
                return self._evict_unread(numbers)
            freed = self._evict_unread(numbers)
            with contextlib.suppress(OSError):
                self._save_states(numbers)
            return freed

    def _evict_unread(self, numbers: range) -> int:
        freed = 0
        for number in itertools.filterfalse(self._is_pinned, numbers):
            if self._states[number] == _USED:
                lib.chunk_change_state(self._served, number, _USED, _VERIFIED)
            elif self._states[number] in (_UNCHECKED, _VERIFIED):
                lib.chunk_evict(self._served, number)
                _native.punch_hole(self._fd, self.starts[number], self.index.sizes[number])
                freed += self.index.sizes[number]
        return freed

    def _verify(self, number: int) -> None:
        self.read(number)

    def seal(self, threads: int) -> bool:
        """Verify the unchecked chunks, seal the file if all are intact, and say if it is sealed.

        The caller must keep the file pinned meanwhile.
        """
        with self._lock:
            if self.is_sealed or self._fd < 0:
                return self.is_sealed
            self._distrust_if_changed()
        unchecked = [number for number, state in enumerate(self._states) if state == _UNCHECKED]
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(self._verify, unchecked))
        with self._lock:
            if self.is_sealed or self._fd < 0:
                return self.is_sealed
            self._distrust_if_changed()
            if _MISSING in self._states or _UNCHECKED in self._states:
                return False
            os.ftruncate(self._fd, self.starts[-1])  # which drops the states, and any stray data
            os.ftruncate(self._fd, self.size)
            for number, length in enumerate(self.index.lengths):
                if not length:
                    _native.punch_hole(self._fd, self.starts[number], self.index.sizes[number])
            self._space.directory.seal(self._fd, self._path, self._digest)
            self.is_sealed = True
        return True

    def close(self) -> None:
        self._space.remove(self)
        with self._lock:
            if self._fd < 0:
                return
            if not self.is_sealed:
                with contextlib.suppress(OSError):
                    self._distrust_if_changed()
                    self._save_states(range(len(self.index)))
            _native.mark_read(self._fd)
            os.close(self._fd)
            self._fd = -1
