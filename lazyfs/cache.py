"""The node's cache of layers, a directory that the daemons of a host may share.

Each file holds one layer, with holes where chunks have not been fetched. `HEX.erofs` is sealed: all
of it has been verified since the host started, and it can be mounted. Nothing is synced, so after a
crash or a reboot it is verified anew. `HEX.N.partial` belongs to one layer server, which is filling
it. A file that is in use is locked, and so is not evicted.
"""

import contextlib
import fcntl
import itertools
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from libdsec.errors import InvalidArgument
from libdsec.versions import check_version

FORMAT = 1
_NAME = re.compile(r"[0-9a-f]{64}\.(erofs|[0-9]+\.partial)")


def _try_lock(fd: int, kind: int) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
        return True
    return False


def _open_locked(path: Path, flags: int, kind: int) -> int | None:
    """Open and `flock` a file. Return None if it is missing, locked or has been replaced."""
    try:
        fd = os.open(path, flags, 0o600)
    except FileNotFoundError:
        if flags & os.O_CREAT:
            raise
        return None
    with contextlib.suppress(FileNotFoundError):
        if _try_lock(fd, kind) and os.path.samestat(os.fstat(fd), path.stat()):
            return fd
    os.close(fd)
    return None


@dataclass(frozen=True)
class CacheLimits:
    """The limits on how much of its disk the cache may take."""

    most_bytes: int
    keep_free_bytes: int
    """The cache shrinks so that its disk has this much left."""


class CacheDirectory:
    """Opens, seals and evicts the cache's files. Any method may block."""

    def __init__(self, path: Path, limits: CacheLimits) -> None:
        self.path = path
        self.limits = limits
        self.last_used_bytes = 0
        """The size of the cache after the last call of `free_space`."""
        # The stamp is a time of change that names this boot, and that any write undoes.
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
        self._stamp_ns = int(boot_id[:7], 16) * 10**9

    def prepare(self) -> None:
        """Create the directory if need be, and check that it is a cache in a known format."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        names = os.listdir(self.path)
        marker = f"format-{FORMAT}"
        if marker not in names:
            for name in names:
                if found := re.fullmatch(r"format-(\d+)", name):
                    version = int(found[1])
                    check_version(self.path, found=version, supported=FORMAT, remedy="empty it")
            if {*names} - {"lost+found"}:
                raise InvalidArgument(f"{self.path} is not a DSec cache, and not empty")
            (self.path / marker).touch()

    def sealed_path(self, digest: str) -> Path:
        return self.path / f"{digest.removeprefix('sha256:')}.erofs"

    def _partial_paths(self, digest: str) -> Iterator[Path]:
        return (self.sealed_path(digest).with_suffix(f".{n}.partial") for n in itertools.count())

    def stamp(self, fd: int) -> None:
        """Vouch for a file's content, until the next write to it or the next boot."""
        os.utime(fd, ns=(time.time_ns(), self._stamp_ns))

    def has_stamp(self, fd: int) -> bool:
        return os.fstat(fd).st_mtime_ns == self._stamp_ns

    def has_sealed(self, digest: str) -> bool:
        try:
            return self.sealed_path(digest).stat().st_mtime_ns == self._stamp_ns
        except OSError:
            return False

    def open_sealed(self, digest: str) -> int | None:
        """Open a layer's sealed file under a shared lock, or return None if there is none."""
        fd = _open_locked(self.sealed_path(digest), os.O_RDONLY, fcntl.LOCK_SH)
        if fd is None or self.has_stamp(fd):
            return fd
        os.close(fd)
        return None

    def open_partial(self, digest: str) -> tuple[int, Path]:
        """Open and lock a file to fetch a layer into, and return its descriptor and its path."""
        for path in self._partial_paths(digest):
            if (fd := _open_locked(path, os.O_RDWR | os.O_CREAT, fcntl.LOCK_EX)) is not None:
                break
        assert fd is not None
        # A file whose seal has lapsed is probably still intact, so reuse its content.
        sealed = self.sealed_path(digest)
        if (lapsed := _open_locked(sealed, os.O_RDWR, fcntl.LOCK_EX)) is not None:
            if not self.has_stamp(lapsed):
                sealed.rename(path)
                fd, lapsed = lapsed, fd
            os.close(lapsed)
        return fd, path

    def seal(self, fd: int, path: Path, digest: str) -> None:
        """Mark a partial file as verified, and give it the name under which it is mounted."""
        self.stamp(fd)
        fcntl.flock(fd, fcntl.LOCK_SH)
        path.rename(self.sealed_path(digest))

    def _files(self, start: str = "") -> Iterator[tuple[Path, os.stat_result]]:
        for name in os.listdir(self.path):
            if name.startswith(start) and _NAME.fullmatch(name):
                with contextlib.suppress(FileNotFoundError):
                    yield self.path / name, os.stat(self.path / name)

    def cached_bytes(self, digest: str) -> int:
        files = self._files(digest.removeprefix("sha256:"))
        return max((info.st_blocks * 512 for _, info in files), default=0)

    def used_bytes(self) -> int:
        return sum(info.st_blocks * 512 for _, info in self._files())

    def _evict(self, path: Path) -> bool:
        if (fd := _open_locked(path, os.O_RDONLY, fcntl.LOCK_EX)) is None:
            return False
        try:
            path.unlink(missing_ok=True)
        finally:
            os.close(fd)
        return True

    def forget(self, digests: list[str]) -> None:
        """Evict the files of these layers, except those that are in use."""
        names = {digest.removeprefix("sha256:") for digest in digests}
        for path, _ in self._files():
            if path.name[:64] in names:
                self._evict(path)

    def free_space(self, wanted: int = 0) -> int:
        """Evict unused files, least recently used first, until `wanted` bytes are available.

        Return the number of bytes available, which is negative if the cache is over its limit.
        """
        files = sorted(self._files(), key=lambda file: file[1].st_atime_ns)
        disk = os.statvfs(self.path)
        used = sum(info.st_blocks * 512 for _, info in files)
        spare = disk.f_bavail * disk.f_frsize - self.limits.keep_free_bytes
        most = min(self.limits.most_bytes, used + spare)
        for path, info in files:
            if most - used < wanted and self._evict(path):
                used -= info.st_blocks * 512
        self.last_used_bytes = used
        return most - used

    def trim(self) -> None:
        """Evict unused files until the cache is within its limits."""
        with contextlib.suppress(OSError):
            self.free_space()
