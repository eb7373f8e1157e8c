"""A layer's index: its chunks, which give its digest, and where in the store each one lies."""

import hashlib
import heapq
import itertools
import struct
from array import array
from typing import Self

from libdsec.versions import check_version

FORMAT = 1
MAX_CHUNK_BYTES = 256 << 10
ALIGNMENT = 2 << 20
"""A layer is padded with zeros to a multiple of this, which virtio-pmem needs."""

_MAGIC = b"DSECLAYR"
_HEADER = struct.Struct("<8sIIII")
_PACK = struct.Struct("<16sI")
_HASH_BYTES = 32
_COLUMN_TYPES = "IIQI"


class Corrupt(OSError):
    """What the store gave is not what was put there. Reading it again may help."""


def layer_key(digest: str) -> str:
    return f"layers/{digest.removeprefix('sha256:')}"


def pack_key(writer: str, number: int) -> str:
    return f"packs/{writer[:2]}/{writer}-{number}"


def pack_name(key: str) -> tuple[str, int]:
    writer, _, number = key.rpartition("/")[2].partition("-")
    return writer, int(number)


def hook_key(chunk_hash: bytes) -> str:
    """Return the key of a chunk's hook, a small object that names a layer with that chunk."""
    return f"hooks/{chunk_hash[-1]:02x}/{chunk_hash.hex()}"


def _checked(data: bytes, end: int) -> None:
    if hashlib.sha256(memoryview(data)[:end]).digest() != data[end : end + _HASH_BYTES]:
        raise Corrupt("a layer's index is corrupt")


def head_size(data: bytes) -> int:
    """Return how many bytes `decode_packs` needs of the index that begins with `data`."""
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise Corrupt("a layer's index is corrupt")
    packs: int = _HEADER.unpack_from(data)[2]
    return _HEADER.size + packs * _PACK.size + _HASH_BYTES


def decode_packs(data: bytes) -> list[str]:
    end = head_size(data) - _HASH_BYTES
    _checked(data, end)
    check_version("a layer", found=_HEADER.unpack_from(data)[1], supported=FORMAT)
    names = _PACK.iter_unpack(data[_HEADER.size : end])
    return [pack_key(writer.hex(), number) for writer, number in names]


class Index:
    """A table of a layer's chunks, with each one's hash, size and location in a pack.

    A chunk of zeros has the stored length 0, and is in no pack.
    """

    def __init__(self) -> None:
        self.metadata_chunks = 0
        self.packs: list[str] = []
        self.hashes = bytearray()
        self._columns = [array(kind) for kind in _COLUMN_TYPES]
        self.sizes, self.pack_numbers, self.offsets, self.lengths = self._columns

    def __len__(self) -> int:
        return len(self.sizes)

    def append(self, chunk_hash: bytes, size: int, pack: int, offset: int, length: int) -> None:
        self.hashes += chunk_hash
        for column, value in zip(self._columns, (size, pack, offset, length), strict=True):
            column.append(value)

    def replace(self, number: int, chunk_hash: bytes, pack: int, offset: int, length: int) -> None:
        """Put another chunk of the same size in a chunk's place."""
        self.hashes[number * _HASH_BYTES : (number + 1) * _HASH_BYTES] = chunk_hash
        self.pack_numbers[number] = pack
        self.offsets[number] = offset
        self.lengths[number] = length

    def drop_unused_packs(self) -> None:
        used = sorted({*itertools.compress(self.pack_numbers, self.lengths)})
        new_numbers = {old: new for new, old in enumerate(used)}
        self.packs = [self.packs[old] for old in used]
        self.pack_numbers[:] = array("I", (new_numbers.get(old, 0) for old in self.pack_numbers))

    def hash(self, number: int) -> bytes:
        return bytes(self.hashes[number * _HASH_BYTES : (number + 1) * _HASH_BYTES])

    def place(self, number: int) -> tuple[int, int, int]:
        """Return a chunk's pack number, its offset in that pack, and its stored length."""
        return self.pack_numbers[number], self.offsets[number], self.lengths[number]

    @property
    def digest(self) -> str:
        identity = struct.pack("<I", self.metadata_chunks) + self.hashes + self.sizes.tobytes()
        return f"sha256:{hashlib.sha256(identity).hexdigest()}"

    def hooks(self) -> list[bytes]:
        """Return the hashes of a sample of chunks, which a similar layer would also choose."""
        numbers = [n for n in range(self.metadata_chunks, len(self)) if self.lengths[n]]
        chosen = heapq.nsmallest(4, map(self.hash, numbers))
        for number in numbers:
            starts_large_file = self.sizes[number] == MAX_CHUNK_BYTES != self.sizes[number - 1]
            if starts_large_file or self.hashes[number * _HASH_BYTES] < 4:
                chosen.append(self.hash(number))
        return [*dict.fromkeys(chosen)]

    def encode(self) -> bytes:
        data = _HEADER.pack(_MAGIC, FORMAT, len(self.packs), len(self), self.metadata_chunks)
        names = map(pack_name, self.packs)
        data += b"".join(_PACK.pack(bytes.fromhex(writer), number) for writer, number in names)
        data += hashlib.sha256(data).digest()
        data += self.hashes + b"".join(column.tobytes() for column in self._columns)
        return data + hashlib.sha256(data).digest()

    @classmethod
    def decode(cls, data: bytes, digest: str | None) -> Self:
        index = cls()
        index.packs = decode_packs(data)
        _, _, _, count, index.metadata_chunks = _HEADER.unpack_from(data)
        at = head_size(data)
        row_bytes = _HASH_BYTES + sum(column.itemsize for column in index._columns)
        _checked(data, at + count * row_bytes)
        index.hashes[:] = data[at : at + count * _HASH_BYTES]
        at += count * _HASH_BYTES
        for column in index._columns:
            column.frombytes(data[at : at + count * column.itemsize])
            at += count * column.itemsize
        if digest not in (None, index.digest):
            raise Corrupt("a layer's index does not match its digest")
        return index
