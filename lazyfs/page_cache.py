"""Has the kernel read parts of a served layer before a program waits for them.

A read through the layer server takes several times as long as one from a disk. Both calls block,
though not for the data.
"""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

_STEP_BYTES = 128 << 10  # For each call, the kernel reads no more than its read-ahead window.
_MAX_METADATA_BYTES = 16 << 20


def _read_ahead(fd: int, offset: int, size: int) -> None:
    for start in range(offset, offset + size, _STEP_BYTES):
        length = min(_STEP_BYTES, offset + size - start)
        os.posix_fadvise(fd, start, length, os.POSIX_FADV_WILLNEED)


def warm_metadata(file_or_device: Path, size: int) -> None:
    with contextlib.suppress(OSError), file_or_device.open("rb", buffering=0) as file:
        _read_ahead(file.fileno(), 0, min(size, _MAX_METADATA_BYTES))


def warm_files(mount: str, parts: Iterable[tuple[bytes, int, int]]) -> None:
    """Start reading ahead each part of a file, given as a path, an offset and a size.

    The paths come from the store, so none is allowed to lead out of the mount.
    """
    for path, offset, size in parts:
        with contextlib.suppress(OSError, ValueError):
            names = path.split(b"/")
            if b".." in names:
                continue
            fd = os.open(mount, os.O_PATH | os.O_DIRECTORY)
            try:
                for name in names:
                    inner = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=fd)
                    os.close(fd)
                    fd = inner
                _read_ahead(fd, offset, min(size, os.fstat(fd).st_size))
            finally:
                os.close(fd)
