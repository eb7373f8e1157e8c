"""The record of what a copy of a sandbox's changes holds, against which the next copy is made.

A copy is a chain of layers. The first has all the changes, and each later one is an increment,
which has only what differs from those below it.

A manifest is a pickle, which only snapshot workers write and read. It does not outlast its daemon.
"""

import hashlib
import os
import pickle
from pathlib import Path
from typing import NamedTuple

Signature = tuple[int, int, int]
"""The device, the inode number and the change time that a file had when it was copied."""


def key_of(path: str) -> bytes:
    """Return a short stand-in for a directory's path, which can be very long."""
    return hashlib.sha256(os.fsencode(path)).digest()[:16]


class File(NamedTuple):
    """Anything in a copy that is neither a directory nor a whiteout."""

    signature: Signature | None
    """None stands for a file that was open for writing, and so has to be copied again."""
    layer: int
    """The position in the chain of the layer that has it."""
    serial: int
    """A number that only its hard links share with it, within that layer."""
    names: int
    """How many hard links it has in the copy."""
    offset: int
    size: int
    """The size of its content, which lies at `offset` in the layer, on whole blocks."""
    is_plain: bool
    """Whether it is a regular file with no extended attributes."""


class Folder(NamedTuple):
    """A directory in a copy."""

    key: bytes
    stamp: bytes | None
    """Its stamp, or None if something below it can change and leave the stamp as it is."""
    metadata: tuple[int, ...]
    xattrs: dict[bytes, bytes]
    is_opaque: bool
    entry_count: int
    """The number of entries below it, at any depth."""


Entries = dict[bytes, File | Folder | None]
"""A directory's entries by name. None is a whiteout."""


class Manifest(NamedTuple):
    """What a chain of layers shows when they are stacked."""

    folders: dict[bytes, bytes]
    """Each directory's `Entries`, by its key. They are pickled, as most are never read."""
    layer_count: int
    live_bytes: int
    """The size of the files that show."""
    dead_bytes: int
    """The size of those that a later layer hides, and that still take space."""
    filters: str
    """What decided which changes were left out. An increment needs the same."""
    dropped: list[tuple[str, str]]

    def entries(self, key: bytes) -> Entries:
        entries: Entries = pickle.loads(self.folders[key])
        return entries

    def save(self, path: Path) -> None:
        path.write_bytes(pickle.dumps(self))


def load(path: Path) -> Manifest:
    manifest: Manifest = pickle.loads(path.read_bytes())
    return manifest
