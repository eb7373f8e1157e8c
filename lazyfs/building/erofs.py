"""Lays a tree out as uncompressed EROFS: all metadata first, then each file on whole blocks.

The fields are those of the kernel's `fs/erofs/erofs_fs.h`. No optional feature is used.
"""

import hashlib
import stat
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

BLOCK = 4096
_MAGIC = 0xE0F5E1E2
SUPER_AT = 1024
SUPER = struct.Struct("<IIIBBHQQIIII16s64x")
UUID_AT = SUPER_AT + 48
UUID_BYTES = 16
INODE = struct.Struct("<HHH2xQIIIIqII16x")
DIRENT = struct.Struct("<QHBx")
XATTR = struct.Struct("<BBH")
XATTR_HEADER = 12
SLOT = 32  # an inode's number is its offset in these
_EXTENDED = 1
INLINE = 2 << 1
_FILE_TYPES = {
    stat.S_IFREG: 1,
    stat.S_IFDIR: 2,
    stat.S_IFCHR: 3,
    stat.S_IFBLK: 4,
    stat.S_IFIFO: 5,
    stat.S_IFLNK: 7,
}
XATTR_PREFIXES = {
    b"user.": 1,
    b"system.posix_acl_access": 2,
    b"system.posix_acl_default": 3,
    b"trusted.": 4,
    b"security.": 6,
}


@dataclass(slots=True, eq=False)
class Inode:
    """A file, directory, link or device of a layer's tree. Hard links share one object."""

    mode: int
    uid: int = 0
    gid: int = 0
    mtime_ns: int = 0
    xattrs: Mapping[bytes, bytes] | None = None
    size: int = 0
    """The size of a regular file. `source` is the offset of its content in the spool."""
    source: int = 0
    target: bytes = b""
    device: int = 0
    entries: dict[bytes, "Inode"] | None = None


@dataclass(slots=True)
class _Place:
    """Where an inode and its body lie in the image."""

    parent: Inode
    links: int = 1
    offset: int = 0
    size: int = 0
    block: int = 0
    is_inline: bool = False
    xattrs: bytes = b""
    rows: list[list[bytes]] = field(default_factory=list)


def whole_blocks(size: int) -> int:
    return size + -size % BLOCK


def device_number(major: int, minor: int) -> int:
    if not (0 <= major < 1 << 12 and 0 <= minor < 1 << 20):
        raise ValueError(f"there can be no device {major}:{minor}")
    return minor & 0xFF | major << 8 | (minor & ~0xFF) << 12


def _encode_xattrs(xattrs: Mapping[bytes, bytes]) -> bytes:
    encoded = bytes(XATTR_HEADER)
    for name, value in sorted(xattrs.items()):
        prefix = next(each for each in XATTR_PREFIXES if name.startswith(each))
        rest = name[len(prefix) :]
        encoded += XATTR.pack(len(rest), XATTR_PREFIXES[prefix], len(value)) + rest + value
        encoded += bytes(-len(encoded) % 4)
    return encoded


def _rows(entries: dict[bytes, Inode]) -> tuple[list[list[bytes]], int]:
    """Return a directory's names, grouped by block, and the directory's size."""
    rows: list[list[bytes]] = [[]]
    used = 0
    for name in sorted([b".", b"..", *entries]):
        if used + DIRENT.size + len(name) > BLOCK:
            rows.append([])
            used = 0
        rows[-1].append(name)
        used += DIRENT.size + len(name)
    return rows, (len(rows) - 1) * BLOCK + used


class Layout:
    """Decides where each inode and each file's content lies in an EROFS image.

    The content of `files` follows the metadata, in order. The files of a directory are neighbours,
    since they tend to be used together.

    With `metadata_at`, the content lies before the metadata instead, each file at its `source`, and
    the image's first block is a copy of the metadata's first block.
    """

    def __init__(self, root: Inode, metadata_at: int = 0) -> None:
        self._first_block = metadata_at // BLOCK
        self._places = {root: _Place(root)}
        self._collect(root)
        self.files = [inode for inode in self._places if inode.size]
        end = self._place_inodes()
        for inode, place in self._places.items():
            if place.size and not place.is_inline and not inode.size:
                place.block = end // BLOCK
                end = end + whole_blocks(place.size)
        self._metadata_size = end
        for inode in self.files:
            self._places[inode].block = (inode.source if metadata_at else end) // BLOCK
            end += 0 if metadata_at else whole_blocks(inode.size)
        self._blocks = self._first_block + end // BLOCK

    def offset_of(self, file: Inode) -> int:
        """Return where a regular file's content lies in the image."""
        return self._places[file].block * BLOCK

    def _collect(self, root: Inode) -> None:
        directories = [root]
        while directories:
            directory = directories.pop()
            children = [inode for _, inode in sorted((directory.entries or {}).items())]
            for inode in children:
                if place := self._places.get(inode):
                    place.links += 1
                else:
                    self._places[inode] = _Place(directory)
            below = [inode for inode in reversed(children) if inode.entries is not None]
            self._places[directory].links = 2 + len(below)
            directories += below

    def _place_inodes(self) -> int:
        offset = SUPER_AT + SUPER.size
        for inode, place in self._places.items():
            if inode.entries is None:
                place.size = inode.size or len(inode.target)
            else:
                place.rows, place.size = _rows(inode.entries)
            if inode.xattrs:
                place.xattrs = _encode_xattrs(inode.xattrs)
            size = INODE.size + len(place.xattrs)
            place.is_inline = not inode.size and 0 < place.size <= BLOCK - size
            if place.is_inline:
                size += place.size
            if offset % BLOCK + size > BLOCK:
                offset = whole_blocks(offset)
            place.offset = offset
            offset += size + -size % SLOT
        return whole_blocks(offset)

    def _directory_blocks(self, directory: Inode, place: _Place) -> Iterator[bytes]:
        entries = {b".": directory, b"..": place.parent} | (directory.entries or {})
        for names in place.rows:
            fields = []
            at = DIRENT.size * len(names)
            for name in names:
                inode = entries[name]
                number = self._places[inode].offset // SLOT
                fields.append(DIRENT.pack(number, at, _FILE_TYPES[stat.S_IFMT(inode.mode)]))
                at += len(name)
            yield b"".join(fields + names).ljust(BLOCK, b"\0")

    def metadata(self, content_hash: bytes = b"") -> bytearray:
        """Return the superblock, the inodes, and the bodies of directories and links.

        `content_hash` goes into the UUID, since an overlay needs its layers' UUIDs to differ.
        """
        image = bytearray(self._metadata_size)
        for serial, (inode, place) in enumerate(self._places.items()):
            block = place.block
            if block and not inode.size:  # this body is a part of the metadata
                block += self._first_block
            xattr_count = (len(place.xattrs) - XATTR_HEADER) // 4 + 1 if place.xattrs else 0
            INODE.pack_into(
                image,
                place.offset,
                (_EXTENDED | INLINE) if place.is_inline else _EXTENDED,
                xattr_count,
                inode.mode,
                place.size,
                inode.device or block,
                serial,
                inode.uid,
                inode.gid,
                *divmod(inode.mtime_ns, 10**9),
                place.links,
            )
            at = place.offset + INODE.size
            image[at : at + len(place.xattrs)] = place.xattrs
            at += len(place.xattrs)
            if place.size and not inode.size:
                body = inode.target or b"".join(self._directory_blocks(inode, place))[: place.size]
                at = at if place.is_inline else place.block * BLOCK
                image[at : at + len(body)] = body
        root = next(iter(self._places.values())).offset // SLOT
        uuid = hashlib.sha256(hashlib.sha256(image).digest() + content_hash).digest()
        counts = (root, len(self._places), 0, 0, self._blocks, self._first_block, 0)
        SUPER.pack_into(image, SUPER_AT, _MAGIC, 0, 0, BLOCK.bit_length() - 1, 0, *counts, uuid)
        return image
