"""Records which stored layers the lowest archives of an imported image came to.

A later image that begins with the same archives then needs neither to download nor to read them.
A record is only a hint, and protects nothing from `gc`.
"""

import functools
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from dsec.dsecd.common.tasks import for_each
from dsec.lazyfs.names import is_digest
from dsec.lazyfs.store.access import Store, encode_record
from dsec.lazyfs.store.catalog import directory_of
from dsec.lazyfs.store.index import layer_key
from libdsec.projects import lineage
from libdsec.results import from_wire

IMPORTS = "imports"
_AT_ONCE = 16


@dataclass(frozen=True, kw_only=True)
class Base:
    """The lowest archives of an image, and the layers in the store that they make."""

    chain: str
    """The `chain_id` of the digests that the archives have when they are uncompressed."""
    archives: int
    layers: list[str]
    sizes: list[int]
    """The size of each layer."""
    top_bytes: int
    """The size of the files in the archives of the last layer, which decides where it ends."""
    unpacked_bytes: int
    entries: int
    """How many entries the archives have. This and `unpacked_bytes` count toward the limits."""


NO_BASE = Base(chain="", archives=0, layers=[], sizes=[], top_bytes=0, unpacked_bytes=0, entries=0)


def chain_id(digests: Sequence[str]) -> str:
    """Return a hash that stands for some archives in their order."""
    return hashlib.sha256(" ".join(digests).encode(errors="replace")).hexdigest()


def _key(digests: Sequence[str], project: str) -> str:
    return f"{IMPORTS}/{directory_of(project)}/{chain_id(digests)}"


async def find_base(store: Store, digests: Sequence[str], project: str) -> Base | None:
    """Return the longest start of these archives whose layers the store has, if there is any.

    The digests may be those of the compressed archives or of the uncompressed ones. Knowing a
    digest is no right to its content, so only the project and its parents are asked.
    """

    async def read(key: str) -> Base | None:
        return await store.record(key, functools.partial(from_wire, Base), if_sound=True)

    counts = range(1, len([*itertools.takewhile(is_digest, digests)]) + 1)
    keys = [_key(digests[:count], each) for count in counts for each in lineage(project)]
    found = filter(None, await for_each(keys, read, _AT_ONCE))
    for base in sorted(found, key=lambda base: base.archives, reverse=True):
        if all(await for_each(map(layer_key, base.layers), store.exists, _AT_ONCE)):
            return base
    return None


async def remember(store: Store, bases: list[Base], digests: Sequence[str], project: str) -> None:
    """Record the bases of an image, under digests of its archives that have been verified."""

    async def write(base: Base) -> None:
        key = _key(digests[: base.archives], project)
        await store.write(key, encode_record(**vars(base)), durable=False)

    await for_each(bases, write, _AT_ONCE)
