"""Keeps the benchmarks from filling a disk, or from flushing any but their own."""

import shutil
import subprocess
from pathlib import Path

from libdsec import Unsupported

_LEFT_FREE_BYTES = 1 << 30


def sync(directory: Path) -> None:
    """Write out the file system that holds this directory, and no other."""
    subprocess.run(["sync", "--file-system", directory], check=True)


def require_space(directory: Path, size: int) -> None:
    """Refuse to go on unless `size` bytes can be written there, and 1 GiB is then still free."""
    needed = size + _LEFT_FREE_BYTES
    free = shutil.disk_usage(directory).free
    if free < needed:
        raise Unsupported(
            f"this needs {needed >> 20} MiB free in {directory}, which has {free >> 20}"
        )
