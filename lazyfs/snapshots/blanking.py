"""Makes a version of a stored layer in which some files' content is zeros.

A snapshot that builds on an earlier one must not carry what has been overwritten since.
A later layer would hide that from a container, but not from a VM's root, who can read the devices.
"""

import functools
import hashlib
import itertools
import os
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence

import zstandard

from dsec.dsecd.common.tasks import for_each
from dsec.lazyfs.building.erofs import UUID_AT, UUID_BYTES
from dsec.lazyfs.store import chunks
from dsec.lazyfs.store.access import Store
from dsec.lazyfs.store.index import Corrupt, Index
from dsec.lazyfs.store.publish import Publisher, Replacement
from libdsec.errors import Unavailable

_Patch = tuple[int, bytes]
"""An offset in a chunk, and the bytes to put there."""
_AT_ONCE = 16


@functools.lru_cache(maxsize=64)
def _zeros(size: int) -> Replacement:
    return Replacement(hashlib.sha256(bytes(size)).digest(), b"")


def _patched(store: Store, index: Index, number: int, patches: list[_Patch]) -> Replacement:
    pack, offset, length = index.place(number)
    stored = store.objects.read(index.packs[pack], offset, length)
    original = chunks.unpack(stored, index.sizes[number], index.hash(number))
    if original is None:
        raise Corrupt("a chunk is corrupt")
    data = bytearray(original)
    for at, patch in patches:
        data[at : at + len(patch)] = patch
    stored = chunks.pack(bytes(data), zstandard.ZstdCompressor())
    return Replacement(hashlib.sha256(data).digest(), stored)


async def blank(
    store: Store, publisher: Publisher, digest: str, ranges: Sequence[tuple[int, int]]
) -> str:
    """Publish a layer with zeros from the start to the end of each range, and return its digest.

    The publisher must be keeping the layer `digest`.
    """
    lost = Unavailable("the store has lost a part of the sandbox's last snapshot")
    index = await store.index(digest)
    if index is None:
        raise lost
    starts = [0, *itertools.accumulate(index.sizes)]
    replacements: dict[int, Replacement] = {}
    patches = defaultdict[int, list[_Patch]](list)
    patches[0].append((UUID_AT, os.urandom(UUID_BYTES)))  # An overlay needs these to differ.
    for start, end in ranges:
        for number in range(bisect_right(starts, start) - 1, bisect_left(starts, end)):
            first = max(start, starts[number])
            size = min(end, starts[number + 1]) - first
            if size == index.sizes[number]:
                replacements[number] = _zeros(size)
            elif index.lengths[number]:
                patches[number].append((first - starts[number], bytes(size)))

    async def patch(number: int) -> None:
        work = functools.partial(_patched, store, index, number, patches[number])
        try:
            replacements[number] = await store.call(work)
        except FileNotFoundError:
            raise lost from None

    await for_each(patches, patch, _AT_ONCE)
    return await publisher.add_with_replacements(index, replacements)
