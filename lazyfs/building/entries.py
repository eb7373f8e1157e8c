"""Converts a tar entry to an inode, keeping only what a layer may hold."""

import decimal
import stat
import tarfile
from typing import NamedTuple

from dsec.lazyfs.building.erofs import BLOCK, Inode, device_number

MAX_ID = 2**31 - 1
NOBODY = 65534
MAX_XATTR_BYTES = 60_000
LATEST_S = 1 << 34

_XATTR = "SCHILY.xattr."
ACLS = (b"system.posix_acl_access", b"system.posix_acl_default")
_TYPES = {
    tarfile.DIRTYPE: stat.S_IFDIR,
    tarfile.SYMTYPE: stat.S_IFLNK,
    tarfile.CHRTYPE: stat.S_IFCHR,
    tarfile.BLKTYPE: stat.S_IFBLK,
    tarfile.FIFOTYPE: stat.S_IFIFO,
}


class Entry(NamedTuple):
    """One entry of an archive, converted for a layer."""

    name: bytes
    inode: Inode | bytes
    """The entry's inode or, for a hard link, the name that it links to."""


def _encode(text: str) -> bytes:
    if "\0" in text:
        raise ValueError("a name holds a NUL")
    return text.encode(errors="surrogateescape")


def is_kept_xattr(name: bytes, kind: int) -> bool:
    """Return whether a layer keeps this extended attribute on a file of this type.

    The rest, such as trusted.overlay.*, would steer the host's overlay or security modules.
    """
    if name.startswith(b"user."):
        return kind in (stat.S_IFREG, stat.S_IFDIR) and name != b"user."
    return name == b"security.capability" or (name in ACLS and kind != stat.S_IFLNK)


def _xattrs(info: tarfile.TarInfo, kind: int) -> dict[bytes, bytes] | None:
    kept = {
        name: value.encode(errors="surrogateescape")
        for key, value in info.pax_headers.items()
        if key.startswith(_XATTR) and is_kept_xattr(name := _encode(key.removeprefix(_XATTR)), kind)
    }
    if any(len(name) > 255 for name in kept):
        raise ValueError("an attribute's name is too long")
    if sum(len(name) + len(value) + 8 for name, value in kept.items()) > MAX_XATTR_BYTES:
        raise ValueError(f"its extended attributes take over {MAX_XATTR_BYTES} bytes")
    return kept or None


def to_entry(info: tarfile.TarInfo, source: int) -> Entry:
    """Convert a tar header. `source` is the offset of the file's content in the spool."""
    if info.islnk():
        return Entry(_encode(info.name), _encode(info.linkname))
    kind = stat.S_IFREG if info.isreg() else _TYPES.get(info.type)
    if kind is None:
        raise ValueError(f"it has the unknown type {info.type!r}")
    # A sandbox has only these ids; it could neither change nor delete a file of any other.
    uid, gid = (number if 0 <= number <= MAX_ID else NOBODY for number in (info.uid, info.gid))
    seconds = decimal.Decimal(info.pax_headers.get("mtime", info.mtime))
    mtime_ns = int(seconds.min(LATEST_S).max(-LATEST_S) * 10**9)
    inode = Inode(kind | info.mode & 0o7777, uid, gid, mtime_ns, _xattrs(info, kind))
    if kind == stat.S_IFREG:
        if info.size < 0:
            raise ValueError("its size is negative")
        inode.size = info.size
        inode.source = source
    elif kind == stat.S_IFLNK:
        inode.mode = kind | 0o777
        inode.target = _encode(info.linkname)
        if not 0 < len(inode.target) < BLOCK:
            raise ValueError("the link's target is empty or too long")
    elif kind in (stat.S_IFCHR, stat.S_IFBLK):
        inode.device = device_number(info.devmajor, info.devminor)
    return Entry(_encode(info.name), inode)
