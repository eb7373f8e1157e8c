"""A file that checked records are added to. They are not synced, and survive the daemon's death."""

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


class Record(NamedTuple):
    at: int
    end: int
    kind: int
    id: bytes


def encode(kind: int, id: bytes, fields: object) -> bytes:
    payload = msgpack.packb(fields, default=list, buf_size=1024)
    header = _HEADER.pack(len(payload), zlib.crc32(payload), kind, id)
    return b"".join((header, payload, _TRAILER.pack(len(payload))))


def _payload(fd: int, at: int) -> bytes | None:
    if len(header := os.pread(fd, _HEADER.size, at)) == _HEADER.size:
        size, checksum, kind, _ = _HEADER.unpack(header)
        if kind and at + size < os.fstat(fd).st_size:
            payload = os.pread(fd, size, at + _HEADER.size)
            return payload if zlib.crc32(payload) == checksum else None
    return None


class RecordFile:
    __slots__ = ("path", "size")

    def __init__(self, path: str, size: int = 0) -> None:
        self.path, self.size = path, size

    @classmethod
    def open(cls, path: str) -> "RecordFile":
        """A record that was half written is cut off."""
        with open(path, "r+b", buffering=0) as file:
            self = cls(path, size := file.seek(0, os.SEEK_END))
            last = int.from_bytes(os.pread(file.fileno(), 4, max(0, size - 4)), "little")
            at = size - last - _OVERHEAD
            if at < 0 or not last or len(_payload(file.fileno(), at) or b"") != last:
                self.size = file.truncate(max((each.end for each in self.scan()), default=0))
        return self

    def append(self, records: bytes) -> int:
        """Gives where they begin. If it raises OSError, nothing was added."""
        fd = os.open(self.path, os.O_WRONLY | (0 if self.size else os.O_CREAT | os.O_TRUNC), 0o600)
        try:
            done = os.pwrite(fd, records, self.size)
            while done < len(records):
                done += os.pwrite(fd, records[done:], self.size + done)
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(fd, self.size)
            raise
        finally:
            os.close(fd)
        self.size += done
        return self.size - done

    def scan(self, at: int = 0) -> Iterator[Record]:
        """Up to the file's end as it is now, or to any damage."""
        size = self.size
        if at >= size:
            return
        with open(self.path, "rb") as file:
            while file.seek(at) + _OVERHEAD <= size:
                length, _, kind, id = _HEADER.unpack(
                    file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
                )
                if not kind or (end := at + length + _OVERHEAD) > size:
                    return
                yield Record(at, end, kind, id)
                at = end

    @contextlib.contextmanager
    def reader(
        self, on_extension: Callable[[int, bytes], object] = msgpack.ExtType
    ) -> Iterator[Callable[[int], Any]]:
        """Gives a function from where a record begins to its fields."""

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
        with self.reader(on_extension) as read:
            return read(at)
