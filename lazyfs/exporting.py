"""Reads parts of an image's merged tree as a tar archive, from its mounted layers.

Its functions block, and must be called in one of trio's threads.
"""

import decimal
import os
import stat
import tarfile
from collections.abc import Generator, Iterator, Sequence

import trio

from dsec.lazyfs.building.entries import is_kept_xattr
from dsec.lazyfs.layer_view import Found, LayerView, ancestors_of
from libdsec import rooted_paths, wire
from libdsec.errors import InvalidArgument
from libdsec.protocol.replies import Place

_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
    stat.S_IFCHR: tarfile.CHRTYPE,
    stat.S_IFBLK: tarfile.BLKTYPE,
}
_MAX_PATH_LENGTH = 4096


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _is_directory(found: Found | None) -> bool:
    return found is not None and stat.S_ISDIR(found.info.st_mode)


def _resolve(view: LayerView, path: str) -> str:
    def read_link(link: str) -> str | None:
        trio.from_thread.check_cancelled()
        if len(link) > _MAX_PATH_LENGTH:
            raise InvalidArgument(f"a path can have {_MAX_PATH_LENGTH} characters")
        return view.read_link(link)

    return rooted_paths.resolve(path, read_link)


def locate(directories: Sequence[str], path: bytes) -> Place:
    """Say where a path leads in the merged tree of some layers."""
    view = LayerView(directories)
    real = _resolve(view, os.fsdecode(path))
    existing = ""
    for each in (*ancestors_of(real), real) if real else ():
        if view.find(each) is None:
            break
        existing = each
    return Place(
        path=os.fsencode(real),
        existing=os.fsencode(existing),
        is_directory=not real or _is_directory(view.find(real)),
    )


class _Archiver:
    """Writes the entries of a merged tree."""

    def __init__(self, directories: Sequence[str]) -> None:
        self._directories = directories
        self._view = LayerView(directories)
        self._first_names: dict[tuple[str, int], str] = {}

    def _names_in(self, path: str) -> list[str]:
        return self._view.names_in(_resolve(self._view, path))

    def matches(self, pattern: str) -> Iterator[bytes]:
        for path in rooted_paths.expand(pattern, self._names_in):
            real = _resolve(self._view, path)
            root = Found(os.stat(self._directories[-1]), [*reversed(self._directories)])
            if found := self._view.find(real) if real else root:
                yield from self._tree(real, f".{path}", found)
        yield bytes(2 * tarfile.BLOCKSIZE)

    def _tree(self, real: str, name: str, found: Found) -> Iterator[bytes]:
        file = found.layers[0] + real
        header = self._header(file, _text(os.fsencode(name)), found)
        yield header.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
        if header.size:
            with open(os.open(file, os.O_RDONLY | os.O_NOFOLLOW), "rb", buffering=0) as stream:
                while piece := stream.read(wire.CHUNK_BYTES):
                    yield piece
            yield bytes(-header.size % tarfile.BLOCKSIZE)
        if header.isdir():
            view = LayerView(self._directories)  # It keeps its lookups, so each is for one level.
            for each in view.names_in(real):
                inner = view.find(f"{real}/{each}")
                assert inner is not None
                yield from self._tree(f"{real}/{each}", f"{name}/{each}", inner)

    def _header(self, file: str, name: str, found: Found) -> tarfile.TarInfo:
        info = found.info
        kind = stat.S_IFMT(info.st_mode)
        header = tarfile.TarInfo(name)
        header.type = _TYPES[kind]
        header.mode = stat.S_IMODE(info.st_mode)
        header.uid, header.gid = info.st_uid, info.st_gid
        header.mtime = info.st_mtime_ns // 10**9
        extended = {"mtime": f"{decimal.Decimal(info.st_mtime_ns).scaleb(-9):f}"}
        for each in map(os.fsencode, os.listxattr(file, follow_symlinks=False)):
            if is_kept_xattr(each, kind):
                value = os.getxattr(file, each, follow_symlinks=False)
                extended[f"SCHILY.xattr.{_text(each)}"] = _text(value)
        header.pax_headers = extended
        first_name = name
        if kind != stat.S_IFDIR and info.st_nlink > 1:
            first_name = self._first_names.setdefault((found.layers[0], info.st_ino), name)
        if first_name != name:
            header.type = tarfile.LNKTYPE
            header.linkname = first_name
        elif kind == stat.S_IFREG:
            header.size = info.st_size
        elif kind == stat.S_IFLNK:
            header.linkname = _text(os.readlink(os.fsencode(file)))
        elif kind in (stat.S_IFCHR, stat.S_IFBLK):
            header.devmajor, header.devminor = os.major(info.st_rdev), os.minor(info.st_rdev)
        return header


def archive_of(directories: Sequence[str], pattern: bytes) -> Generator[bytes, None, None]:
    """Yield an archive of what a pattern matches, the same each time.

    Each match comes under its own path, and before what is in it. If it is a link, it is followed.
    """
    return wire.in_frames(_Archiver(directories).matches(os.fsdecode(pattern)))
