"""Receives the archives that a client sends for an import."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

import trio

from dsec.dsecd.common.single_flight import Report
from libdsec.errors import InvalidArgument
from libdsec.image_directory import ImageFiles
from libdsec.results import Progress


@dataclass(frozen=True, kw_only=True)
class Upload:
    """An image or a layer that a client is sending."""

    config: bytes | None
    sizes: list[int] | None
    """Where each archive ends. With None, all the bytes are one archive."""
    skipped: int
    """How many lower archives the client has left out."""
    read: Callable[[], Awaitable[bytes]]
    """Returns the next bytes of the archives, one after the other, and then none."""

    async def save(self, directory: Path, max_bytes: int, report: Report) -> ImageFiles:
        """Write each archive to a file in a new directory."""
        too_large = InvalidArgument(f"it is over {max_bytes >> 20} MiB (max_image_mb)")
        sizes = self.sizes
        total = None if sizes is None else sum(sizes)
        received = 0
        piece = b""
        if (total or 0) > max_bytes:
            raise too_large
        directory.mkdir()
        lengths = [max_bytes] if sizes is None else sizes
        paths = [directory / str(index) for index in range(len(lengths))]
        for path, left in zip(paths, lengths, strict=True):
            async with await trio.open_file(path, "wb") as file:
                while left and (piece := piece or await self.read()):
                    written = await file.write(piece[:left])
                    piece = piece[written:]
                    left = left - written
                    received = received + written
                    report(Progress("sending", received, total))
            if left and sizes is not None:
                raise InvalidArgument("it shrank while it was being read")
        if piece or await self.read():
            raise InvalidArgument("it grew while it was being read") if sizes else too_large
        return ImageFiles(self.config, paths, self.skipped)
