"""Keeps the benchmarks from filling a disk, or from flushing any but their own."""

import shutil
import subprocess
from pathlib import Path

from libdsec import Unsupported

_LEFT_FREE_BYTES = 1 << 30


def sync(folder: Path) -> None:
    """Write out the file system that holds this folder, and no other."""
    subprocess.run(["sync", "--file-system", folder], check=True)


def require_space(folder: Path, size: int) -> None:
    """Refuse to go on unless `size` bytes can be written there, and 1 GiB is then still free."""
    needed = size + _LEFT_FREE_BYTES
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise Unsupported(f"this needs {needed >> 20} MiB free in {folder}, which has {free >> 20}")
