"""The records in which listings and trees travel. `docs/protocol.md` describes them."""

import errno
import os
import stat
import struct
from typing import Any, NamedTuple

from libdsec.results import FileInfo

HEADER = struct.Struct("<IIIHHQq")
PIECE = struct.Struct("<I")
MAX_DEPTH = 256
END_OF_DIRECTORY = bytes(HEADER.size)

_TYPES: dict[int, Any] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "symlink",
    stat.S_IFIFO: "fifo",
    stat.S_IFSOCK: "socket",
}


class Header(NamedTuple):
    """The fixed part of an entry, which the name and a link's target follow."""

    mode: int
    uid: int
    gid: int
    name_size: int
    target_size: int
    size: int
    mtime_ns: int


def malformed(what: str) -> OSError:
    return OSError(errno.EBADMSG, f"The sandbox sent {what}")


def encode(name: bytes, file: os.stat_result, target: bytes = b"") -> bytes:
    mtime_ns = max(-(2**63), min(file.st_mtime_ns, 2**63 - 1))
    header = HEADER.pack(file.st_mode, 0, 0, len(name), len(target), file.st_size, mtime_ns)
    return header + name + target


def decode_listing(data: bytes) -> list[FileInfo]:
    infos = []
    at = 0
    while at < len(data):
        if len(data) - at < HEADER.size:
            raise malformed("half an entry")
        header = Header._make(HEADER.unpack_from(data, at))
        middle = at + HEADER.size + header.name_size
        name, target = data[at + HEADER.size : middle], data[middle : middle + header.target_size]
        if (at := middle + header.target_size) > len(data):
            raise malformed("half an entry")
        infos.append(
            FileInfo(
                name=name.decode(errors="surrogateescape"),
                type=_TYPES.get(header.mode & 0o170000, "device"),
                size=header.size,
                mode=header.mode & 0o7777,
                uid=header.uid,
                gid=header.gid,
                mtime_ns=header.mtime_ns,
                link_target=target.decode(errors="surrogateescape") or None,
            )
        )
    return infos
