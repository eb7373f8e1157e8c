"""An append-only file of records with checksums.

A record has a header (the payload's length, its CRC-32, a kind and an id), a msgpack payload, and
the length again, by which the last record is found from the file's end. Writes are not synced, but
they survive the daemon's death.
"""

import contextlib
import os
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgpack

from libdsec.errors import Unavailable

NO_ID = bytes(16)
_HEADER = struct.Struct("<IIB16s")
_TRAILER = struct.Struct("<I")
_OVERHEAD = _HEADER.size + _TRAILER.size
_PACKER = msgpack.Packer(default=list)  # It runs no Python code, so threads can share it.

_MAX_KEPT_OPEN = 64
_kept_open: dict["RecordFile", int] = {}
"""The descriptors of the files that are likely to be appended to again, the latest last."""


class Record(NamedTuple):
    """Where a record begins and ends in its file, and what its header says."""

    at: int
    end: int
    kind: int
    id: bytes


def encode(kind: int, id: bytes, fields: object) -> bytes:
    """Return a whole record, ready for `RecordFile.append`. Its kind must not be 0."""
    payload = _PACKER.pack(fields)
    header = _HEADER.pack(len(payload), zlib.crc32(payload), kind, id)
    return b"".join((header, payload, _TRAILER.pack(len(payload))))


def _payload(fd: int, at: int) -> bytes | None:
    """Return the payload of the record at that offset, or None if it is damaged or cut short."""
    header = os.pread(fd, _HEADER.size, at)
    if len(header) < _HEADER.size:
        return None
    size, checksum, kind, _ = _HEADER.unpack(header)
    if not kind or at + size >= os.fstat(fd).st_size:
        return None
    payload = os.pread(fd, size, at + _HEADER.size)
    return payload if zlib.crc32(payload) == checksum else None


class RecordFile:
    """Appends to and reads one such file. It holds a descriptor only if `append` is asked to."""

    __slots__ = ("path", "size")

    def __init__(self, path: str, size: int = 0) -> None:
        self.path = path
        self.size = size

    @classmethod
    def open(cls, path: str) -> "RecordFile":
        """Open a file that exists, and cut off a last record that was only half written."""
        with open(path, "r+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            self = cls(path, size)
            last = int.from_bytes(os.pread(file.fileno(), 4, max(0, size - 4)), "little")
            at = size - last - _OVERHEAD
            if at < 0 or not last or len(_payload(file.fileno(), at) or b"") != last:
                self.size = file.truncate(max((each.end for each in self.scan()), default=0))
        return self

    def append(self, records: bytes, *, keep_open: bool = False) -> int:
        """Add encoded records, and return their offset. After an OSError, none was added.

        With `keep_open`, the file stays open until an append without it, or until others displace
        it.
        """
        fd = _kept_open.pop(self, None)
        if fd is None:
            flags = os.O_WRONLY if self.size else os.O_WRONLY | os.O_CREAT | os.O_TRUNC
            fd = os.open(self.path, flags, 0o600)
        try:
            done = os.pwrite(fd, records, self.size)
            while done < len(records):
                done += os.pwrite(fd, records[done:], self.size + done)
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(fd, self.size)
            os.close(fd)
            raise
        if keep_open:
            _kept_open[self] = fd
            if len(_kept_open) > _MAX_KEPT_OPEN:
                os.close(_kept_open.pop(next(iter(_kept_open))))
        else:
            os.close(fd)
        self.size += done
        return self.size - done

    def scan(self, at: int = 0) -> Iterator[Record]:
        """Yield the records from that offset to the present end, or to any damage."""
        size = self.size
        if at >= size:
            return
        with open(self.path, "rb") as file:
            while file.seek(at) + _OVERHEAD <= size:
                header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
                length, _, kind, id = _HEADER.unpack(header)
                end = at + length + _OVERHEAD
                if not kind or end > size:
                    return
                yield Record(at, end, kind, id)
                at = end

    @contextlib.contextmanager
    def reader(
        self, on_extension: Callable[[int, bytes], object] = msgpack.ExtType
    ) -> Iterator[Callable[[int], Any]]:
        """Open the file, and yield a function that returns the fields of a record by its offset."""

        def read(at: int) -> Any:
            if (payload := _payload(file.fileno(), at)) is None:
                raise Unavailable(f"the log {os.path.basename(self.path)} is damaged at byte {at}")
            return msgpack.unpackb(payload, ext_hook=on_extension, strict_map_key=False)

        try:
            file = open(self.path, "rb", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise Unavailable(f"cannot read a log: {error.strerror}") from None
        with file:
            yield read

    def read(self, at: int, on_extension: Callable[[int, bytes], object] = msgpack.ExtType) -> Any:
        """Return the fields of the one record that begins at that offset."""
        with self.reader(on_extension) as read:
            return read(at)
