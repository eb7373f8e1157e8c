"""Reads the tree back from a layer's metadata. This understands only what `Layout` writes."""

import stat
from collections.abc import Iterator

from dsec.lazyfs.building import erofs
from dsec.lazyfs.building.erofs import BLOCK, Inode

_PREFIXES_BY_NUMBER = {number: prefix for prefix, number in erofs.XATTR_PREFIXES.items()}


def _xattrs(encoded: bytes) -> dict[bytes, bytes] | None:
    xattrs = {}
    at = erofs.XATTR_HEADER
    while at < len(encoded):
        name_size, prefix, value_size = erofs.XATTR.unpack_from(encoded, at)
        value_at = at + erofs.XATTR.size + name_size
        name = _PREFIXES_BY_NUMBER[prefix] + encoded[at + erofs.XATTR.size : value_at]
        at = value_at + value_size
        xattrs[name] = encoded[value_at:at]
        at += -at % 4
    return xattrs or None


def _names(body: bytes) -> Iterator[tuple[bytes, int]]:
    """Yield each name in a directory, with its inode's number."""
    for at in range(0, len(body), BLOCK):
        block = body[at : at + BLOCK]
        rows = [*erofs.DIRENT.iter_unpack(block[: erofs.DIRENT.unpack_from(block)[1]])]
        ends = [*(row[1] for row in rows[1:]), len(block)]
        for (number, begin, _), end in zip(rows, ends, strict=True):
            if (name := block[begin:end].rstrip(b"\0")) not in (b".", b".."):
                yield name, number


def read_tree(metadata: bytes) -> Inode:
    """Return a layer's root. Each file's `source` is the offset of its content in the layer."""
    inodes: dict[int, Inode] = {}

    def read(number: int) -> Inode:
        if number in inodes:
            return inodes[number]
        fields = erofs.INODE.unpack_from(metadata, number * erofs.SLOT)
        layout, xattr_count, mode, size, block, _, uid, gid, seconds, nanoseconds, _ = fields
        xattrs_at = number * erofs.SLOT + erofs.INODE.size
        xattrs_end = xattrs_at + (erofs.XATTR_HEADER + 4 * (xattr_count - 1) if xattr_count else 0)
        xattrs = _xattrs(metadata[xattrs_at:xattrs_end])
        inode = inodes[number] = Inode(mode, uid, gid, seconds * 10**9 + nanoseconds, xattrs)
        start = xattrs_end if layout & erofs.INLINE else block * BLOCK
        if stat.S_ISREG(mode):
            inode.size = size
            inode.source = start
        elif stat.S_ISLNK(mode):
            inode.target = metadata[start : start + size]
        elif stat.S_ISDIR(mode):
            inode.entries = {}
            for name, child in _names(metadata[start : start + size]):
                inode.entries[name] = read(child)
        else:
            inode.device = block
        return inode

    return read(erofs.SUPER.unpack_from(metadata, erofs.SUPER_AT)[5])


def files_of(root: Inode) -> dict[Inode, bytes]:
    """Return each file of a tree that has content, with one path to it."""
    files: dict[Inode, bytes] = {}
    directories = [(b"", root)]
    while directories:
        path, directory = directories.pop()
        for name, inode in (directory.entries or {}).items():
            if inode.entries is not None:
                directories.append((path + name + b"/", inode))
            elif inode.size:
                files.setdefault(inode, path + name)
    return files
