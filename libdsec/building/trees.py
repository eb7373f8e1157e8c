"""Trees of files on their way into a step: from the context, an image or an archive."""

import copy
import hashlib
import io
import json
import posixpath
import tarfile
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import IO

from libdsec import wire
from libdsec.errors import InvalidArgument

MAX_ENTRIES = 1_000_000
MADE_AT = 946_684_800
"""The time of what a build makes up. It is fixed, and late enough for a ZIP archive to hold it."""
WHITEOUT = ".wh."


@dataclass(frozen=True)
class Entry:
    """One file, directory or link. Its `info` has its metadata, and its name does not count."""

    path: str
    """Its path below the top of its tree, with a leading slash. The top's own is empty."""
    info: tarfile.TarInfo
    open: Callable[[], IO[bytes] | None] = lambda: None
    identity: object = None
    """What its hard links have in common."""


@dataclass(frozen=True)
class Tree:
    """What one source of a COPY stands for. The first entry is its top."""

    path: str
    """The source's path, with a leading slash."""
    entries: list[Entry]
    is_unpacked: bool = False
    """Whether it is the content of an archive, to which `--chmod` does not apply."""

    @property
    def is_directory(self) -> bool:
        return self.entries[0].info.isdir()


def directory(path: str, owner: tuple[int, int] = (0, 0), mode: int = 0o755) -> Entry:
    info = tarfile.TarInfo()
    info.type = tarfile.DIRTYPE
    info.uid, info.gid = owner
    info.mode = mode
    info.mtime = MADE_AT
    return Entry(path, info)


def file(path: str, content: bytes, owner: tuple[int, int] = (0, 0), mode: int = 0o644) -> Entry:
    info = directory(path, owner, mode).info
    info.type = tarfile.REGTYPE
    info.size = len(content)
    return Entry(path, info, lambda: io.BytesIO(content))


def _normal(name: str) -> str:
    return posixpath.normpath(f"/{name.lstrip('/')}").rstrip("/")


def entries_of(archive: tarfile.TarFile) -> Iterator[Entry]:
    """Yield an archive's entries. A path cannot lead above the archive's top."""
    files: dict[str, tarfile.TarInfo] = {}
    for count, member in enumerate(archive, 1):
        if count > MAX_ENTRIES:
            raise InvalidArgument(f"one step can copy {MAX_ENTRIES} files")
        path = _normal(member.name)
        if member.islnk():
            if _normal(member.linkname) not in files:
                raise InvalidArgument(f"{member.name!r} is a hard link to a missing file")
            member = files[_normal(member.linkname)]
        files[path] = member

        def open_member(member: tarfile.TarInfo = member) -> IO[bytes] | None:
            return archive.extractfile(member)

        yield Entry(path, member, open_member, None if member.isdir() else member)


def content(entry: Entry) -> Iterator[bytes]:
    if not entry.info.isreg() or (stream := entry.open()) is None:
        return
    with stream:
        left = entry.info.size
        while left and (piece := stream.read(min(left, wire.CHUNK_BYTES))):
            left -= len(piece)
            yield piece
        if left or stream.read(1):
            raise InvalidArgument(f"{entry.path!r} changed while it was being read")


def content_of(entry: Entry, max_bytes: int) -> bytes:
    if entry.info.size > max_bytes:
        raise InvalidArgument(f"{entry.path!r} is over {max_bytes} bytes")
    return b"".join(content(entry))


def _xattrs(info: tarfile.TarInfo) -> dict[str, str]:
    return {key: text for key, text in info.pax_headers.items() if key.startswith("SCHILY.xattr.")}


def digest_of(trees: Iterable[Tree]) -> str:
    """Return a digest of the trees' names, metadata and content. Times do not count."""
    digest = hashlib.sha256()
    for tree in trees:
        for entry in tree.entries:
            info = entry.info
            facts = [tree.path, entry.path, info.type.decode(), info.mode, info.size, info.linkname]
            digest.update(json.dumps([*facts, _xattrs(info)], sort_keys=True).encode())
            for piece in content(entry):
                digest.update(piece)
    return digest.hexdigest()


def _members(entries: Iterable[Entry], top: str) -> Iterator[bytes]:
    first_names: dict[object, str] = {}
    for entry in entries:
        info = copy.copy(entry.info)
        info.name = top + entry.path
        info.uname = info.gname = ""
        info.pax_headers = _xattrs(entry.info)
        if "mtime" in entry.info.pax_headers:
            info.pax_headers["mtime"] = entry.info.pax_headers["mtime"]
        if info.isreg():
            info.type = tarfile.REGTYPE  # It may have been a sparse file.
        if entry.identity and first_names.setdefault(entry.identity, info.name) != info.name:
            info.type = tarfile.LNKTYPE
            info.linkname = first_names[entry.identity]
        if not info.isreg():
            info.size = 0
        yield info.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
        if info.isreg():
            yield from content(entry)
            yield bytes(-info.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def archive_of(entries: Iterable[Entry], top: str = ".") -> Generator[bytes, None, None]:
    """Yield a tar archive, with `top` before each entry's path, in pieces that fit in a frame."""
    return wire.in_frames(_members(entries, top))


def refuse_whiteouts(entries: Iterable[Entry]) -> None:
    for entry in entries:
        if f"/{WHITEOUT}" in entry.path:
            raise InvalidArgument(f"in an image, a name such as {entry.path!r} means a deletion")
