"""Records of changes to the host that must be undone even if their maker is killed.

A record is a file of JSON lines in /run/dsec/host-records/KIND/. Whoever needs the change holds a
lock on that file. The kernel drops the lock when its last holder dies, so any other process can
tell that the change has been abandoned, and undo it.
"""

import contextlib
import errno
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dsec.isolation import cgroup_host
from dsec.isolation.file_locks import try_to_lock

FORMAT = 1
_DIRECTORY = Path("/run/dsec/host-records")
_TURN_TIMEOUT_S = 20


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class HostRecord:
    """One record, which this process holds through the locked descriptor `fd`."""

    def __init__(self, path: Path, fd: int) -> None:
        self.path = path
        self.fd = fd

    @classmethod
    def create(cls, kind: str, name: str) -> "HostRecord":
        """Start an empty record. If one of this name is being undone, wait until that is over."""
        path = _DIRECTORY / kind / name
        path.parent.mkdir(parents=True, exist_ok=True)
        while True:
            record = cls(path, os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600))
            fcntl.flock(record.fd, fcntl.LOCK_EX)
            if not record._is_deleted():
                os.ftruncate(record.fd, 0)
                record.add("format", FORMAT)
                return record
            record.close()

    def _is_deleted(self) -> bool:
        return os.fstat(self.fd).st_nlink == 0

    def add(self, key: str, value: object) -> None:
        """Note one more change. Call this before making it."""
        os.write(self.fd, json.dumps({key: value}, default=str).encode() + b"\n")

    def values(self, key: str) -> list[Any]:
        """Return all that was added under `key`, in order."""
        values = []
        for line in os.pread(self.fd, os.fstat(self.fd).st_size, 0).splitlines():
            with contextlib.suppress(ValueError):  # a crash of the host can leave a torn line
                if key in (entry := json.loads(line)):
                    values.append(entry[key])
        return values

    def add_cgroup(self, directory: Path) -> None:
        """Note a cgroup in a form that does not depend on where its tree is mounted."""
        self.add("cgroup_paths", cgroup_host.paths_of(directory))

    def cgroups(self) -> list[Path]:
        """Return the recorded cgroups.

        Raise OSError if no mount shows one, since it must not be taken for an empty one.
        """
        directories = []
        for paths in self.values("cgroup_paths"):
            if not (found := cgroup_host.directories_of(paths)):
                raise OSError(errno.ENOENT, f"no mount shows the cgroup {paths}")
            directories.append(found.popitem()[1])
        return directories

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)

    def close(self) -> None:
        os.close(self.fd)


def abandoned(kind: str) -> Iterator[HostRecord]:
    """Yield each record that has no holder. The caller holds it until it asks for the next one."""
    for path in sorted((_DIRECTORY / kind).glob("*")):
        try:
            record = HostRecord(path, os.open(path, os.O_RDWR | os.O_APPEND))
        except FileNotFoundError:
            continue
        with contextlib.closing(record):
            try:
                fcntl.flock(record.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            is_from_a_newer_release = any(each > FORMAT for each in record.values("format"))
            if not record._is_deleted() and not is_from_a_newer_release:
                yield record


@contextlib.contextmanager
def turn_to_undo() -> Iterator[None]:
    """Wait until no other process is undoing changes, and keep the others waiting for the block.

    A record that another process is undoing looks like one in use, so the later steps that depend
    on it would fail. The wait has a limit, so that a stuck process cannot hold up every daemon.
    """
    if not _DIRECTORY.exists():  # Nothing has been recorded since the host started.
        yield
        return
    fd = os.open(_DIRECTORY, os.O_RDONLY)
    try:
        try_to_lock(fd, _TURN_TIMEOUT_S)
        yield
    finally:
        os.close(fd)
