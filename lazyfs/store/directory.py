"""A store in a directory, which may be on a shared mount.

It keeps to what 3FS has: no locks, links, attributes, unnamed files or flags on `rename`.
"""

import contextlib
import errno
import heapq
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from dsec.lazyfs.store.objects import LEASES, MARKER, SWEEPS, Listed
from libdsec.errors import InvalidArgument

DRAFTS = "drafts"
_LASTING = (DRAFTS, LEASES, SWEEPS)
"""These directories are made with the store, since a client may remember one as missing."""


def _sync_directory(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
    finally:
        os.close(fd)


class Directory:
    """Keeps each object as a file, which it writes as a draft and then renames into place."""

    stale_s = 0.0
    least_read_bytes = 0

    def __init__(self, root: Path) -> None:
        self._root = root

    def _check_mounted(self) -> None:
        """Raise an error if the mount has gone, so that it does not pass for an empty store."""
        if not (self._root / MARKER).exists():
            raise OSError(errno.ESTALE, f"{self._root} no longer holds the store")

    def is_empty(self) -> bool:
        names = os.listdir(self._root) if self._root.exists() else []
        return not {*names} - {*_LASTING, "lost+found", "3fs-virt"}

    def _open(self, key: str) -> int:
        try:
            return os.open(f"{self._root}/{key}", os.O_RDONLY)
        except FileNotFoundError:
            if key != MARKER:
                self._check_mounted()
            raise

    def read(self, key: str, start: int = 0, size: int | None = None) -> bytes:
        with open(self._open(key), "rb", buffering=0) as file:
            file.seek(start)
            if size is None:
                return file.readall()
            data = b""
            while len(data) < size and (more := file.read(size - len(data))):
                data += more
            return data

    def write(self, key: str, data: bytes, *, durable: bool = True) -> None:
        if key == MARKER:
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            for name in _LASTING:
                (self._root / name).mkdir(exist_ok=True)
        else:
            self._check_mounted()
        path = self._root / key
        draft = self._root / DRAFTS / secrets.token_hex(16)
        draft.parent.mkdir(exist_ok=True)
        try:
            with draft.open("xb") as file:  # closed before it has a name, so its length is exact
                file.write(data)
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            changed = self._rename(draft, path)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise
        if durable:
            for directory in changed:
                with contextlib.suppress(FileNotFoundError):
                    _sync_directory(directory)

    def _rename(self, draft: Path, path: Path) -> list[Path]:
        """Move a draft into place, and return the directories that have changed."""
        changed = [path.parent]
        for _ in range(8):  # another node may remove the directory while it is empty
            with contextlib.suppress(FileNotFoundError):
                draft.rename(path)
                return changed
            with contextlib.suppress(FileNotFoundError, FileExistsError):
                path.parent.mkdir(parents=True)
            changed = [each for each in path.parents if each.is_relative_to(self._root)]
        raise OSError(errno.ESTALE, f"cannot make {path}")

    def remove(self, key: str) -> None:
        path = self._root / key
        path.unlink(missing_ok=True)
        if key.count("/") > 1 and key.startswith((LEASES, SWEEPS)):
            with contextlib.suppress(OSError):
                path.parent.rmdir()

    def exists(self, key: str) -> bool:
        try:
            os.close(self._open(key))  # a stat may come from a cache
        except FileNotFoundError:
            return False
        return True

    def names(self, directory: str, after: str) -> Iterator[str]:
        try:
            names = [name for name in os.listdir(self._root / directory) if name > after]
        except FileNotFoundError:
            self._check_mounted()
            return
        heapq.heapify(names)  # Most callers take only the first few.
        while names:
            yield heapq.heappop(names)

    def list(self, directory: str) -> Iterator[Listed]:
        try:
            entries = [*os.scandir(self._root / directory)]
        except FileNotFoundError:
            self._check_mounted()
            return
        for entry in entries:
            key = f"{directory}/{entry.name}"
            if entry.is_dir(follow_symlinks=False):
                yield from self.list(key)
                continue
            try:
                info = entry.stat(follow_symlinks=False)
            except FileNotFoundError:
                yield Listed(key, 0, 0)  # its reader has to learn that it was replaced
            else:
                yield Listed(key, info.st_size, info.st_mtime)


class ThreeFs(Directory):
    """A store on 3FS, which is reached through its FUSE mount."""

    stale_s = 30.0  # its clients' default for keeping what they have looked up
    least_read_bytes = 1 << 20

    def is_empty(self) -> bool:
        nearest = next(path for path in (self._root, *self._root.parents) if path.exists())
        device = nearest.stat().st_dev
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
        kinds = {fields[2]: fields[-3] for fields in map(str.split, mounts)}
        kind = kinds.get(f"{os.major(device)}:{os.minor(device)}", "another file system")
        if "hf3fs" not in kind:
            raise InvalidArgument(f"{self._root} is on {kind}, not 3FS; mount it, or use file://")
        return super().is_empty()

    def read(self, key: str, start: int = 0, size: int | None = None) -> bytes:
        if size is None:
            return super().read(key, start)
        before = start % self.least_read_bytes
        whole = before + size + -(before + size) % self.least_read_bytes
        return super().read(key, start - before, whole)[before : before + size]
