"""The interface that a store needs from its storage, which directories and S3 buckets implement."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

MARKER = "format"
"""The key of the object that marks a location as a store, and holds its format's version."""
LEASES = "leases"
SWEEPS = "sweeps"


class Listed(NamedTuple):
    """One object in a listing."""

    key: str
    size: int
    written_at: float


class Objects(Protocol):
    """Storage for objects by key.

    Every method blocks, and raises OSError if it fails. A missing key raises FileNotFoundError.
    """

    stale_s: float
    """For how long after another node has replaced an object the old one may be read here."""
    least_read_bytes: int
    """Reads are aligned to this, and the chunks that come along are kept."""

    def is_empty(self) -> bool: ...

    def read(self, key: str, start: int = 0, size: int | None = None) -> bytes:
        """Return an object or a range of it, which is short if the object ends first."""

    def write(self, key: str, data: bytes, *, durable: bool = True) -> None:
        """Write an object atomically, so that readers find the old one or the new one, whole."""

    def remove(self, key: str) -> None:
        """Remove an object. It is no error if the object is missing."""

    def exists(self, key: str) -> bool: ...

    def names(self, directory: str, after: str) -> Iterator[str]:
        """Yield, in order, the names that follow `after` in a directory that has only objects."""

    def list(self, directory: str) -> Iterator[Listed]:
        """Yield the objects below a directory, at any depth."""
