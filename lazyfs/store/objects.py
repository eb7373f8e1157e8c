"""What a store needs of its storage."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

MARKER = "format"
"""Writing it makes the store."""
LEASES = "leases"
SWEEPS = "sweeps"


class Listed(NamedTuple):
    key: str
    size: int
    written_at: float


class Objects(Protocol):
    """All block, and raise OSError: FileNotFoundError for a key that is not there."""

    stale_s: float
    """For how long after another node has replaced an object the old one may be read here."""
    least_read_bytes: int
    """Reads are aligned to this, and the chunks that come along are kept."""

    def is_empty(self) -> bool: ...

    def read(self, key: str, start: int = 0, size: int | None = None) -> bytes:
        """It gives less than `size` if the object ends first."""

    def write(self, key: str, data: bytes, *, durable: bool = True) -> None:
        """Readers find the old object or the new one, whole."""

    def remove(self, key: str) -> None:
        """A missing one is no error."""

    def exists(self, key: str) -> bool: ...

    def list(self, folder: str) -> Iterator[Listed]:
        """At any depth."""
