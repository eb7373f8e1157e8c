"""Reads a local directory into a tar stream, in which all belongs to root."""

import decimal
import errno
import os
import stat
import tarfile
from collections.abc import Generator, Iterator

from libdsec import wire
from libdsec.errors import InvalidArgument

TAR_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}


def _text(name: str) -> str:
    """Return a name as text that gives the same bytes in the archive, whatever the locale."""
    return os.fsencode(name).decode(errors="surrogateescape")


def _xattrs(path: str) -> dict[str, str]:
    try:
        names = os.listxattr(path, follow_symlinks=False) if hasattr(os, "listxattr") else []
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        names = []
    # ACLs name this machine's users.
    wanted = (name for name in names if name.startswith(("user.", "security.capability")))
    values = {name: os.getxattr(path, name, follow_symlinks=False) for name in wanted}
    return {
        f"SCHILY.xattr.{_text(k)}": v.decode(errors="surrogateescape") for k, v in values.items()
    }


def _content(path: str, info: os.stat_result) -> Iterator[bytes]:
    with open(
        os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb", buffering=0
    ) as file:
        left = info.st_size
        while left and (data := file.read(min(left, wire.CHUNK_BYTES))):
            left -= len(data)
            yield data
        now = os.fstat(file.fileno())
        if left or (now.st_size, now.st_mtime_ns) != (info.st_size, info.st_mtime_ns):
            raise OSError(errno.EIO, "It changed while it was read", path)
    yield bytes(-info.st_size % tarfile.BLOCKSIZE)


def describe(path: str, info: os.stat_result) -> tarfile.TarInfo | None:
    """Return a file's header, with no name yet, or None for a socket or a device."""
    if (kind := TAR_TYPES.get(stat.S_IFMT(info.st_mode))) is None:
        return None
    entry = tarfile.TarInfo()
    entry.type = kind
    entry.mode = stat.S_IMODE(info.st_mode)
    entry.pax_headers = {
        "mtime": f"{decimal.Decimal(info.st_mtime_ns).scaleb(-9):f}",
        **_xattrs(path),
    }
    if entry.issym():
        entry.linkname = _text(os.readlink(path))
    elif entry.isreg():
        entry.size = info.st_size
    return entry


def tree_entries(top: str) -> Iterator[bytes]:
    """Yield the archive's headers and contents. Sockets and devices are left out."""
    first_names: dict[tuple[int, int], str] = {}
    left = [(os.path.realpath(top), ".")]
    while left:
        path, name = left.pop()
        info = os.lstat(path)
        if (entry := describe(path, info)) is None:
            continue
        if os.path.basename(name).startswith(".wh."):
            raise InvalidArgument(f"in a layer, a name such as {path!r} stands for a deletion")
        entry.name = name
        if entry.isdir():
            children = sorted(os.listdir(path), reverse=True)
            left += ((os.path.join(path, each), f"{name}/{_text(each)}") for each in children)
        elif (
            info.st_nlink > 1
            and (first := first_names.setdefault((info.st_dev, info.st_ino), name)) != name
        ):
            entry.type = tarfile.LNKTYPE
            entry.linkname = first
            entry.size = 0
        yield entry.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
        if entry.size:
            yield from _content(path, info)
    yield bytes(2 * tarfile.BLOCKSIZE)


def directory_tar(top: str) -> Generator[bytes, None, None]:
    """Yield a directory's tar archive, in pieces that fit in a frame."""
    return wire.in_frames(tree_entries(top))
