"""Reads a local file or tree into a stream of entries."""

import errno
import os
import stat
from collections.abc import Generator, Iterator

from libdsec import tree_entries, wire
from libdsec.results import Transfer

_PIECE_BYTES = 1 << 30
_MAX_UNSIZED_BYTES = 64 << 20


def _file(path: bytes, name: bytes, transfer: Transfer) -> Iterator[bytes]:
    """Yield a file's entry and content. A growing file is read as far as it reached when opened."""
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
        info = os.fstat(file.fileno())
        if not stat.S_ISREG(info.st_mode):
            raise OSError(errno.EINVAL, "Is a FIFO, a socket or a device", os.fsdecode(path))
        yield tree_entries.encode(name, info)
        transfer.bytes += info.st_size
        while not info.st_size and (data := file.read(wire.INLINE_BYTES)):  # as in /proc
            transfer.bytes += len(data)
            if file.tell() > _MAX_UNSIZED_BYTES:
                raise OSError(errno.EFBIG, "It claims to be empty, and is not", os.fsdecode(path))
            yield from (tree_entries.PIECE.pack(len(data)), data)
        for start in range(0, info.st_size, _PIECE_BYTES):
            left = min(_PIECE_BYTES, info.st_size - start)
            yield tree_entries.PIECE.pack(left)
            while left:
                if not (data := file.read(min(left, wire.CHUNK_BYTES))):
                    raise OSError(errno.EIO, "It shrank while it was read", os.fsdecode(path))
                left -= len(data)
                yield data
        yield tree_entries.PIECE.pack(0)


def _entry(
    path: bytes, info: os.stat_result, place: list[bytes], transfer: Transfer
) -> Iterator[bytes]:
    name = place[-1] if place else b""
    if stat.S_ISLNK(info.st_mode):
        yield tree_entries.encode(name, info, os.readlink(path))
    elif stat.S_ISREG(info.st_mode):
        yield from _file(path, name, transfer)
    elif stat.S_ISDIR(info.st_mode):
        if len(place) > tree_entries.MAX_DEPTH:
            raise OSError(errno.ENAMETOOLONG, "Directories are nested too deep", os.fsdecode(path))
        yield tree_entries.encode(name, info)
        with os.scandir(path) as entries:
            for each in entries:
                inner = each.stat(follow_symlinks=False)
                yield from _entry(each.path, inner, [*place, each.name], transfer)
        yield tree_entries.END_OF_DIRECTORY
    elif place:
        transfer.skipped.append(os.fsdecode(b"/".join(place)))
        return
    else:
        raise OSError(errno.EINVAL, "Is a FIFO, a socket or a device", os.fsdecode(path))
    transfer.entries += 1


def pack(path: bytes, follow_symlinks: bool, transfer: Transfer) -> Generator[bytes, None, None]:
    """Yield a tree in pieces that fit in a frame, and count what is sent in `transfer`.

    The first piece fits in a request.
    """
    top = os.stat(os.fsdecode(path), follow_symlinks=follow_symlinks)
    gathered: list[bytes] = []
    size = 0
    for part in _entry(path, top, [], transfer):
        if gathered and size + len(part) > wire.INLINE_BYTES:
            yield b"".join(gathered)
            gathered, size = [], 0
        gathered.append(part)
        size += len(part)
    yield b"".join(gathered)
