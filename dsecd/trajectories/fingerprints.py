"""Computes fingerprints: digests that are equal when two requests ask for the same operation.

Fingerprints are stored in logs and name the files of keys, so the way they are computed is fixed.
"""

import hashlib
import stat
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgpack

from libdsec import tree_entries
from libdsec.errors import InvalidArgument
from libdsec.protocol.operations import OPERATIONS

_MAX_DEPTH = 8


def _canonical(value: Any, depth: int = 0) -> Any:
    """Return a value with its maps sorted, their None entries dropped, and whole floats as ints."""
    if depth > _MAX_DEPTH:
        raise InvalidArgument(f"an argument is nested over {_MAX_DEPTH} deep")
    if isinstance(value, dict):
        items = (item for item in value.items() if item[1] is not None)
        return {name: _canonical(each, depth + 1) for name, each in sorted(items, key=_by_name)}
    if isinstance(value, list):
        return [_canonical(each, depth + 1) for each in value]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


def _by_name(item: tuple[object, object]) -> str:
    return repr(item[0])


def of_value(value: object) -> bytes:
    """Return the fingerprint of any value that msgpack can pack."""
    return hashlib.blake2b(msgpack.packb(_canonical(value)), digest_size=16).digest()


def _of_tree(file: BinaryIO) -> bytes:
    """Return the fingerprint of an uploaded tree, in the format of `libdsec.tree_entries`.

    Neither times nor order count, since a restarted trainer may have made its files anew.
    """
    digests: list[bytes] = []
    open_directories: list[bytes] = []  # the digests of their paths, outermost first
    while len(raw := file.read(tree_entries.HEADER.size)) == tree_entries.HEADER.size:
        header = tree_entries.Header._make(tree_entries.HEADER.unpack(raw))
        if not header.mode:  # the end of a directory
            del open_directories[-1:]
            continue
        name = file.read(header.name_size)
        link_target = file.read(header.target_size)
        path_digest = of_value([open_directories[-1:], name])
        digest = hashlib.sha256(of_value([path_digest, header.mode, link_target]))
        file_type = header.mode & ~0o7777
        if file_type == stat.S_IFDIR:
            open_directories.append(path_digest)
        elif file_type == stat.S_IFREG:
            for data in _content(file):
                digest.update(data)
        digests.append(digest.digest())
    return hashlib.sha256(b"".join(sorted(digests))).digest()


def _content(file: BinaryIO) -> Iterator[bytes]:
    """Yield one file's content from a tree. It comes in counted pieces, up to an empty one."""
    while left := int.from_bytes(file.read(tree_entries.PIECE.size), "little"):
        while left and (data := file.read(min(left, 1 << 20))):
            yield data
            left -= len(data)


def of_input(operation: str, path: str) -> bytes:
    """Return the fingerprint of a request's streamed input, stored at `path`. This blocks."""
    with open(path, "rb") as file:
        if operation == "upload":
            return _of_tree(file)
        return hashlib.file_digest(file, "sha256").digest()


def of_request(operation: str, arguments: dict[str, Any], of_more_input: bytes | None) -> bytes:
    """Return a request's fingerprint. `of_more_input` is that of its streamed input, if any."""
    ignored = {"progress": None}
    if OPERATIONS[operation].timed_by_node:  # The SDK shortens such a timeout when it asks again.
        ignored["timeout"] = None
    return of_value([operation, arguments | ignored, of_more_input])
