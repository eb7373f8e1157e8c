"""A swap file that the daemon makes, and takes away when no sandbox is left."""

import contextlib
import errno
import hashlib
import logging
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from dsec.dsecd._native import ffi, lib
from dsec.isolation.cgroup_host import is_populated
from dsec.isolation.host_records import HostRecord
from libdsec.errors import Unsupported

log = logging.getLogger("dsec.memory")

RECORDS = "swap"
"""The kind of host record that names a swap `file`, and the cgroup of its node."""


def _turn_on(path: Path, size: int) -> None:
    """Make a swap file, and turn it on. One that an earlier daemon has left on stays as it is."""
    if path.exists() and lib.swapon(bytes(path), 0) < 0 and ffi.errno == errno.EBUSY:
        return
    _turn_off(path)
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            os.posix_fallocate(file.fileno(), 0, size)
        made = subprocess.run(["mkswap", path], capture_output=True, text=True)
        if made.returncode:
            raise OSError(made.stderr.strip())
        if lib.swapon(bytes(path), 0) < 0:
            raise OSError(ffi.errno, os.strerror(ffi.errno))
    except OSError as error:
        path.unlink(missing_ok=True)
        raise Unsupported(
            f"swap_mb: cannot swap to {path}: {error}. It needs `mkswap`, and room on ext4 or XFS"
        ) from None


def _turn_off(path: Path) -> None:
    if not path.exists():
        return
    if lib.swapoff(bytes(path)) < 0 and ffi.errno != errno.EINVAL:  # EINVAL: it was not on
        raise OSError(ffi.errno, os.strerror(ffi.errno), str(path))
    path.unlink()


def turn_off_if_unused(record: HostRecord) -> str | None:
    """Remove a record's swap file unless its node has sandboxes. Return what was removed."""
    if any(is_populated(cgroup) for cgroup in record.cgroups()):
        return None
    files = [Path(file) for file in record.values("file") if os.path.exists(file)]
    for file in files:
        _turn_off(file)
    record.delete()
    return f"the swap file {files[0]}" if files else None


@contextlib.contextmanager
def swap_file(path: Path, size: int | None, cgroup: Path) -> Iterator[None]:
    """Keep a swap file on for the node whose v2 cgroup this is, as long as the node needs it.

    With no `size`, there is only the file that an earlier daemon may have left on.
    """
    if not size and not path.exists():
        yield
        return
    name = hashlib.sha256(bytes(path)).hexdigest()
    with contextlib.closing(HostRecord.create(RECORDS, name)) as record:
        record.add("file", path)
        record.add_cgroup(cgroup)
        try:
            if size:
                _turn_on(path, size)
            yield
        finally:
            try:
                turn_off_if_unused(record)
            except OSError as error:
                log.error("the swap file stays on", extra={"cause": str(error)})
