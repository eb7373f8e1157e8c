"""What the daemon asks of the import builder."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class BuildJob:
    """Turn archives into layers. The result is the number of layers."""

    archives: list[Path]
    """The lowest comes first."""
    diff_ids: list[str | None]
    """The digest that each archive must have once it is decompressed, where that is known."""
    directory: Path
    """This is empty at first. It receives `chunks`, and for each layer, `N.index`."""
    at: str | None
    """The path at which the files are placed. It is None for an image."""
    owner: tuple[int, int] | None
    """The user and group that all files get, in place of those in the archive."""
    mtime: int | None
    """The time that all files get, in place of those in the archive."""
    max_bytes: int
    max_files: int
