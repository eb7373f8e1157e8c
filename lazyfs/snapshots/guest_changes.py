"""Parses the diff that a VM's guest reports, in the format of `guest/changes.h`.

The guest is not trusted, so every field is checked.
"""

import stat
import struct
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import BinaryIO

from dsec.dsecd._native import lib
from dsec.lazyfs.building.entries import (
    ACLS,
    LATEST_S,
    MAX_ID,
    MAX_XATTR_BYTES,
    NOBODY,
    is_kept_xattr,
)
from dsec.lazyfs.building.erofs import BLOCK, Inode, device_number
from dsec.lazyfs.building.tree import HAS_WHITEOUTS, MAX_DEPTH, OPAQUE
from dsec.lazyfs.snapshots.inodes import Refused, Spool

_CHANGE = struct.Struct("<QQQq7IHH")
_PIECE = struct.Struct("<QQ")
_MAX_PIECE = 1 << 16
_ACL_TAGS, _ACL_TAGS_WITH_ID = (1, 4, 16, 32), (2, 8)
_KINDS = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO, stat.S_IFCHR, stat.S_IFBLK)


@dataclass(kw_only=True, slots=True)
class _Change:
    """The fixed-size header of one entry of the diff, with its fields in their wire order."""

    size: int
    device: int
    inode: int
    seconds: int
    nanoseconds: int
    mode: int
    uid: int
    gid: int
    major: int
    minor: int
    flags: int
    depth: int
    name_size: int


_FIELD_NAMES = [each.name for each in fields(_Change)]


def _need(condition: object) -> None:
    if not condition:
        raise Refused("the guest's account of them is malformed")


def _exactly(file: BinaryIO, size: int) -> bytes:
    _need(size <= _MAX_PIECE and len(data := file.read(size)) == size)
    return data


def _piece(file: BinaryIO) -> tuple[int, bytes]:
    offset, size = _PIECE.unpack(_exactly(file, _PIECE.size))
    return offset, _exactly(file, size)


def _pieces(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    while (piece := _piece(file))[1]:
        yield piece


def _is_well_formed(name: bytes, value: bytes) -> bool:
    """Return whether the host's kernel would accept an extended attribute's value."""
    if name in ACLS:
        entries = struct.iter_unpack("<HHI", value[4:]) if len(value) % 8 == 4 else [(0, 0, 0)]
        return value[:4] == b"\2\0\0\0" and all(
            tag in _ACL_TAGS or (tag in _ACL_TAGS_WITH_ID and who < 0xFFFFFFFF)
            for tag, _, who in entries
        )
    if name == b"security.capability":
        is_sized = (len(value), value[1:4]) in ((20, b"\0\0\2"), (24, b"\0\0\3"))
        return is_sized and value[0] < 2 and int.from_bytes(value[20:], "little") <= MAX_ID
    return True


def _xattrs(file: BinaryIO, kind: int) -> dict[bytes, bytes]:
    kept = {}
    size = 0
    for _, name in _pieces(file):
        value = _piece(file)[1]
        _need(len(name) < 256 and b"\0" not in name)
        if is_kept_xattr(name, kind):
            _need(_is_well_formed(name, value))
            kept[name] = value
            size = size + len(name) + len(value) + 8
        if size > MAX_XATTR_BYTES:
            raise Refused(f"a file's extended attributes take over {MAX_XATTR_BYTES} bytes")
    return kept


def _inode(change: _Change, file: BinaryIO, spool: Spool) -> Inode:
    kind = stat.S_IFMT(change.mode)
    uid, gid = (each if each <= MAX_ID else NOBODY for each in (change.uid, change.gid))
    time_ns = max(-LATEST_S, min(change.seconds, LATEST_S)) * 10**9 + change.nanoseconds % 10**9
    inode = Inode(kind | stat.S_IMODE(change.mode), uid, gid, time_ns, _xattrs(file, kind))
    if kind == stat.S_IFREG and not change.flags & lib.CHANGE_ALREADY_SENT:
        inode.size = change.size
        inode.source = spool.reserve(change.size)
    for offset, data in _pieces(file):
        if kind == stat.S_IFREG:
            _need(offset + len(data) <= inode.size)
            spool.write_at(inode.source + offset, data)
        else:
            _need(kind == stat.S_IFLNK and len(data) < BLOCK and b"\0" not in data)
            inode.target = data
    if kind == stat.S_IFSOCK or (kind == stat.S_IFCHR and not (change.major or change.minor)):
        return Inode(stat.S_IFCHR)  # a whiteout
    _need(kind in _KINDS and (inode.target or kind != stat.S_IFLNK))
    if kind in (stat.S_IFCHR, stat.S_IFBLK):
        _need(change.major < 1 << 12 and change.minor < 1 << 20)
        inode.device = device_number(change.major, change.minor)
    elif kind == stat.S_IFDIR:
        inode.entries = {}
        if change.flags & lib.CHANGE_OPAQUE:
            inode.xattrs = {**(inode.xattrs or {}), OPAQUE: b"y"}
    return inode


def read(file: BinaryIO, spool: Spool, max_files: int) -> Inode:
    """Return the tree that a guest's diff describes, and copy its files' content to the spool."""
    root = Inode(stat.S_IFDIR | 0o755, entries={})
    way: list[tuple[bytes, Inode, bool]] = [(b"", root, False)]
    linked: dict[tuple[int, int], Inode] = {}

    def leave_to(depth: int) -> None:
        while len(way) > depth + 1:
            name, directory, is_only_an_ancestor = way.pop()
            if is_only_an_ancestor and not directory.entries:
                (way[-1][1].entries or {}).pop(name, None)

    while head := file.read(_CHANGE.size):
        _need(len(head) == _CHANGE.size)
        change = _Change(**dict(zip(_FIELD_NAMES, _CHANGE.unpack(head), strict=True)))
        name = _exactly(file, change.name_size)
        _need(name not in (b"", b".", b"..") and len(name) < 256 and not {*name} & {*b"/\0"})
        _need(change.depth < min(len(way), MAX_DEPTH + 1))
        leave_to(change.depth)
        parent = way[-1][1]
        inode = _inode(change, file, spool)
        assert parent.entries is not None
        if inode.entries is not None:
            way.append((name, inode, bool(change.flags & lib.CHANGE_ANCESTOR)))
        elif inode.mode == stat.S_IFCHR and not inode.device:
            parent.xattrs = {**(parent.xattrs or {}), HAS_WHITEOUTS: b""}
        elif change.inode:
            inode = linked.setdefault((change.device, change.inode), inode)
        parent.entries[name] = inode
        if not change.flags & lib.CHANGE_ANCESTOR:
            max_files -= 1
        if max_files < 0:
            raise Refused("there are too many changes (max_image_files)")
    leave_to(0)
    spool.seek_to_end()
    return root
