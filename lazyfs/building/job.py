"""What the daemon asks of the import builder."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class StoredLayer(NamedTuple):
    """A layer of the store, as a file that the builder can open."""

    file: Path
    metadata_bytes: int


class Cut(NamedTuple):
    """The state of an import at the end of one of its layers, from which another can go on."""

    archives: int = 0
    layers: int = 0
    top_bytes: int = 0
    """The size of the files in the archives of the last layer."""
    unpacked_bytes: int = 0
    entries: int = 0


@dataclass(frozen=True, kw_only=True)
class BuildJob:
    """Turn archives into layers. The result is the cut after each new layer.

    The first new layer may take the place of the last stored one, if both are small.
    """

    archives: list[Path]
    """The lowest comes first."""
    diff_ids: list[str | None]
    """The digest that each archive must have once it is decompressed, where that is known."""
    stored: list[StoredLayer]
    """The layers that the image's lower archives have come to, which are not among `archives`."""
    start: Cut
    """The cut after the last of those."""
    directory: Path
    """This is empty at first. It receives `chunks`, and for each new layer, `N.index`."""
    at: str | None
    """The path at which the files are placed. It is None for an image."""
    owner: tuple[int, int] | None
    """The user and group that all files get, in place of those in the archive."""
    mtime: int | None
    """The time that all files get, in place of those in the archive."""
    is_extension: bool
    """Whether the archive is a build's step. That gets a layer of its own, whatever its size."""
    max_bytes: int
    max_files: int
