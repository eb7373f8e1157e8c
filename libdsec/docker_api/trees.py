"""Moves trees of files between tar archives and a sandbox, with their owners.

A tree is a list of the builder's `Entry`s. The functions that are not async block.
"""

import contextlib
import functools
import io
import os
import stat
import tarfile
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Generator, Iterable, Iterator
from typing import IO, Any

from anyio import to_thread

from libdsec import tree_entries, wire
from libdsec._directory_tar import TAR_TYPES
from libdsec._files import DEFAULT_DOWNLOAD_BYTES, DEFAULT_ENTRIES
from libdsec.building import trees
from libdsec.building.trees import Entry
from libdsec.docker_api.exchange import MAX_ARCHIVE_BYTES
from libdsec.errors import InvalidArgument, Unsupported
from libdsec.protocol import operations
from libdsec.protocol.fields import MAX_OWNER_ID
from libdsec.sandbox import Sandbox
from libdsec.tree_entries import HEADER, PIECE, Header

_NO_OWNER = 2**32 - 1
_LATEST_S = 9 * 10**9


def _bytes_of(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def in_archive(file: IO[bytes]) -> list[Entry]:
    """Return the entries of a tar archive, compressed or not. They last while it is open."""
    try:
        entries = [*trees.entries_of(tarfile.TarFile.open(fileobj=file, encoding="utf-8"))]
    except (tarfile.TarError, EOFError, OSError) as error:
        raise InvalidArgument(f"the body is not a whole tar archive: {error}") from None
    if sum(each.info.size for each in entries) > MAX_ARCHIVE_BYTES:
        raise InvalidArgument(f"an archive's files may come to {MAX_ARCHIVE_BYTES} bytes")
    return entries


def _record(name: str, info: tarfile.TarInfo | None) -> bytes:
    """Encode an entry. With no `info` it is a directory, which is left as it is if it exists."""
    encoded = _bytes_of(name)
    if info is None:
        header = Header(stat.S_IFDIR | 0o755, _NO_OWNER, 0, len(encoded), 0, 0, time.time_ns())
        return HEADER.pack(*header) + encoded
    kind = stat.S_IFREG if info.isreg() else {v: k for k, v in TAR_TYPES.items()}[info.type]
    target = _bytes_of(info.linkname) if info.issym() else b""
    mtime_ns = round(max(-_LATEST_S, min(info.mtime, _LATEST_S)) * 10**9)
    mode = kind | info.mode & 0o7777
    header = Header(mode, info.uid, info.gid, len(encoded), len(target), info.size, mtime_ns)
    return HEADER.pack(*header) + encoded + target


def _check(entry: Entry) -> None:
    info = entry.info
    shown = repr(entry.path[:200])
    if not (info.isreg() or info.type in TAR_TYPES.values()):
        raise Unsupported(f"DSec cannot make the device {shown}")
    if not (0 <= info.uid <= MAX_OWNER_ID and 0 <= info.gid <= MAX_OWNER_ID):
        raise InvalidArgument(f"{shown} has an owner above {MAX_OWNER_ID}")
    longest = max(len(_bytes_of(each)) for each in (entry.path, info.linkname))
    if longest > 4095 or entry.path.count("/") > tree_entries.MAX_DEPTH or "\0" in entry.path:
        raise InvalidArgument(f"the path {shown} is too long or too deep, or has a NUL")


class TreeStream:
    """Entries in the form that an upload takes. Of two with one path, the later counts.

    The directories that they imply are added. A hard link becomes a copy.
    """

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._entries = {each.path: each for each in entries}
        self._inner = defaultdict[str, dict[str, None]](dict)
        for entry in self._entries.values():
            _check(entry)
            path = entry.path
            while path and path not in self._inner[parent := path.rpartition("/")[0]]:
                self._inner[parent][path] = None
                path = parent
        for path in self._inner.keys() & self._entries.keys():
            if not self._entries[path].info.isdir():
                raise InvalidArgument(f"the archive has files in {path!r}, which is no directory")

    def _parts(self, path: str) -> Iterator[bytes]:
        entry = self._entries.get(path)
        yield _record(path.rpartition("/")[2], entry.info if entry else None)
        if entry is None or entry.info.isdir():
            for each in self._inner.get(path, ()):
                yield from self._parts(each)
            yield tree_entries.END_OF_DIRECTORY
        elif entry.info.isreg():
            for piece in trees.content(entry):
                yield from (PIECE.pack(len(piece)), piece)
            yield PIECE.pack(0)

    def pieces(self) -> Generator[bytes, None, None]:
        return wire.in_frames(self._parts(""))


async def upload(sandbox: Sandbox, path: str, entries: Iterable[Entry]) -> None:
    """Write a tree whose top is `path`, as root, and give its entries their owners."""
    pieces = (await to_thread.run_sync(TreeStream, entries)).pieces()

    async def source() -> bytes:
        return await to_thread.run_sync(next, pieces, b"")

    arguments = sandbox._where(path, 0, input=b"", more_input=True, with_owners=True)
    with contextlib.closing(pieces):
        await sandbox._requester.call(operations.UPLOAD, arguments, source=source)


class _Content(io.RawIOBase):
    """Reads one file's content, which lies in another file as pieces with offsets and sizes."""

    def __init__(self, fd: int, pieces: list[tuple[int, int]]) -> None:
        self._fd = fd
        self._left = pieces[::-1]

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._left:
            return 0
        offset, size = self._left.pop()
        data = os.pread(self._fd, min(size, len(buffer)), offset)
        if len(data) < size:
            self._left.append((offset + len(data), size - len(data)))
        buffer[: len(data)] = data
        return len(data)


def _open_content(fd: int, pieces: list[tuple[int, int]]) -> IO[bytes]:
    return io.BufferedReader(_Content(fd, pieces))


def _in_download(file: IO[bytes]) -> Iterator[Entry]:
    """Yield the entries of a download that has been saved, but for its sockets and devices."""
    directories: list[str] = []
    while raw := file.read(HEADER.size):
        header = Header._make(HEADER.unpack(raw))
        if not header.mode:
            directories.pop()
            continue
        name = file.read(header.name_size).decode(errors="surrogateescape")
        path = f"{directories[-1]}/{name}" if directories else ""
        info = tarfile.TarInfo()
        info.linkname = file.read(header.target_size).decode(errors="surrogateescape")
        info.mode = stat.S_IMODE(header.mode)
        info.uid, info.gid = header.uid, header.gid
        info.mtime = header.mtime_ns // 10**9
        pieces = []
        while stat.S_ISREG(header.mode) and (size := PIECE.unpack(file.read(PIECE.size))[0]):
            pieces.append((file.tell(), size))
            info.size += size
            file.seek(size, os.SEEK_CUR)
        if stat.S_ISDIR(header.mode):
            directories.append(path)
        if stat.S_IFMT(header.mode) in TAR_TYPES:
            info.type = TAR_TYPES[stat.S_IFMT(header.mode)]
            yield Entry(path, info, functools.partial(_open_content, file.fileno(), pieces))


@contextlib.asynccontextmanager
async def download(sandbox: Sandbox, path: str, *, follow: bool) -> AsyncIterator[list[Entry]]:
    """Read the tree at a path, as root. Its files can be read during the block."""
    with tempfile.TemporaryFile(prefix="dsec-docker-") as spool:

        async def sink(stream: int, data: wire.Buffer) -> None:
            if stream == wire.STDOUT:
                await to_thread.run_sync(spool.write, data)

        limits = {"max_bytes": DEFAULT_DOWNLOAD_BYTES, "max_entries": DEFAULT_ENTRIES}
        arguments = sandbox._where(path, 0, follow_symlinks=follow, **limits)
        await sandbox._requester.call(operations.DOWNLOAD, arguments, sink=sink)
        spool.seek(0)
        yield await to_thread.run_sync(lambda: [*_in_download(spool)])
