"""Prefetch lists: what the first run on a stack of layers read, in that order."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from dsec.lazyfs.store.access import Store, encode_record


class FileRead(NamedTuple):
    """A range of one file that a run has read."""

    path: str
    offset: int
    size: int
    at: int
    """Where those bytes are in the layer."""


class Recording(NamedTuple):
    """The chunks and the ranges of files that a run has read from one layer."""

    chunks: list[int]
    files: list[FileRead]


Lists = dict[str, Recording]
"""The recordings of a stack, by the digest of each layer."""


def prefetch_key(digests: Sequence[str]) -> str:
    return f"prefetch/{hashlib.sha256(' '.join(digests).encode()).hexdigest()}"


def _parse_lists(record: dict[str, Any]) -> Lists:
    return {
        str(digest): Recording(
            [*map(int, each["chunks"])],
            [FileRead(str(path), *map(int, numbers)) for path, *numbers in each["files"]],
        )
        for digest, each in record["reads"].items()
    }


async def read_lists(store: Store, digests: Sequence[str]) -> Lists:
    return await store.record(prefetch_key(digests), _parse_lists, if_sound=True) or {}


async def add_lists(store: Store, digests: Sequence[str], lists: Lists) -> None:
    """Store new recordings for a stack. A layer that already has one keeps it."""
    known = await read_lists(store, digests)
    if lists.keys() - known.keys():
        reads = {digest: each._asdict() for digest, each in (lists | known).items()}
        await store.write(prefetch_key(digests), encode_record(layers=digests, reads=reads))
