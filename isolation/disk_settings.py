"""The file through which each container's aether sees the node's disk and learns its reserve.

It holds three little-endian 64-bit numbers: the format, and the reserve in bytes and in entries.
An empty file stands for no reserve. `aether/disk.c` reads it.
"""

import os
import struct
from pathlib import Path

NAME = "disk-settings"
"""The file lies in the container backend's directory."""
_FORMAT = 1


def write(directory: Path, reserve_bytes: int, reserve_entries: int) -> None:
    """Write the settings in place, since running sandboxes hold the file open."""
    with open(
        os.open(directory / NAME, os.O_WRONLY | os.O_CREAT, 0o600), "wb", buffering=0
    ) as file:
        file.write(struct.pack("<3Q", _FORMAT, reserve_bytes, reserve_entries))
