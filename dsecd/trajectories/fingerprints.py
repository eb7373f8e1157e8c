"""What makes two requests the same operation."""

import hashlib
from typing import Any, BinaryIO

import msgpack

from libdsec import _entries
from libdsec.errors import InvalidArgument

_WAITS = ("read", "wait", "http", "fork")  # the SDK shortens their timeouts when it asks again
_MAX_DEPTH = 8


def _canonical(value: Any, depth: int = 0) -> Any:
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
    return hashlib.blake2b(msgpack.packb(_canonical(value)), digest_size=16).digest()


def _of_tree(file: BinaryIO) -> bytes:
    """Neither times nor order count, since a restarted trainer may have made its files anew."""
    digests: list[bytes] = []
    folders: list[bytes] = []
    while len(raw := file.read(_entries.HEADER.size)) == _entries.HEADER.size:
        header = _entries.Header._make(_entries.HEADER.unpack(raw))
        if not header.mode:
            del folders[-1:]
            continue
        place = of_value([folders[-1:], file.read(header.name_size)])
        digest = hashlib.sha256(of_value([place, header.mode, file.read(header.target_size)]))
        if header.mode >> 12 == 0o04:
            folders.append(place)
        while header.mode >> 12 == 0o10 and (left := int.from_bytes(file.read(4), "little")):
            while left and (data := file.read(min(left, 1 << 20))):
                digest.update(data)
                left -= len(data)
        digests.append(digest.digest())
    return hashlib.sha256(b"".join(sorted(digests))).digest()


def of_input(operation: str, path: str) -> bytes:
    """It blocks."""
    with open(path, "rb") as file:
        if operation == "upload":
            return _of_tree(file)
        return hashlib.file_digest(file, "sha256").digest()


def of_request(operation: str, arguments: dict[str, Any], of_more_input: bytes | None) -> bytes:
    waits = {"timeout": None} if operation in _WAITS else {}
    return of_value([operation, arguments | waits | {"progress": None}, of_more_input])
