"""The directories that the sandboxes of a group share."""

import contextlib
import hashlib
import os
import shutil
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import trio

from dsec.dsecd._native import remove_tree
from dsec.dsecd.common.blocking import run_blocking
from dsec.isolation.backend import VOLUME_FILES
from dsec.lazyfs.building.entries import is_kept_xattr
from dsec.lazyfs.layer_view import Found, LayerView
from libdsec.errors import InvalidArgument, NoCapacity, Unavailable
from libdsec.protocol import shards
from libdsec.results import SandboxInfo

_FILLED = "filled"
"""This file in a volume's directory says that an image has given the volume its first files."""
_STAGING = "staging"
_MAX_DEPTH = 256


def directory_name(info: SandboxInfo, volume: str) -> str:
    """Name the directory of a sandbox's volume. The name has the bucket of the group's shard."""
    text = repr((info.project, info.job, info.group, volume)).encode()
    digest = hashlib.blake2s(text, digest_size=16).hexdigest()
    bucket = shards.bucket_of(info.id) or 0
    return f"{digest[: shards.HASH_DIGITS]}{bucket:02x}{digest[shards.HASH_DIGITS :]}.volume"


def directory_names(info: SandboxInfo) -> list[str]:
    """Name the directories of all the volumes that a sandbox has."""
    names = {each["name"] for each in info.mounts if each["type"] == "volume"}
    return [directory_name(info, name) for name in sorted(names)]


def _copy_metadata(source: str, info: os.stat_result, target: str | int) -> None:
    follows = isinstance(target, int)  # Python allows no other value with a descriptor.
    os.chown(target, info.st_uid, info.st_gid, follow_symlinks=follows)
    if not stat.S_ISLNK(info.st_mode):
        os.chmod(target, stat.S_IMODE(info.st_mode))
        for name in os.listxattr(source):
            if is_kept_xattr(os.fsencode(name), stat.S_IFMT(info.st_mode)):
                os.setxattr(target, name, os.getxattr(source, name))
    os.utime(target, ns=(info.st_mtime_ns, info.st_mtime_ns), follow_symlinks=follows)


class _Filling:
    """Copies a directory of an image into a volume, and leaves alone what the volume has already.

    Other sandboxes may be changing the volume meanwhile. So no path in it is followed: each file is
    made in a staging directory, and linked into a directory that is held open.
    """

    def __init__(
        self, view: LayerView, staging: Path, left_out: Collection[str], spare_bytes: float
    ) -> None:
        self._view = view
        self._staging = staging
        self._left_out = left_out
        self._spare_bytes = spare_bytes
        self._staged: dict[tuple[str, int], str] = {}
        self.has_copied = False

    def copy_directory(self, path: str, found: Found, into: int, depth: int = 0) -> None:
        """Copy what a directory holds. One that is not in use yet gets its metadata too."""
        is_unused = not os.listdir(into)
        if depth > _MAX_DEPTH:
            raise InvalidArgument(f"a volume can start with directories {_MAX_DEPTH} deep")
        for name in self._view.names_in(path):
            trio.from_thread.check_cancelled()
            inner = self._view.find(f"{path}/{name}")
            if inner and f"{path}/{name}" not in self._left_out:
                self._copy_entry(f"{path}/{name}", inner, into, depth)
        if is_unused:
            _copy_metadata(found.layers[0] + path, found.info, into)

    def _copy_entry(self, path: str, found: Found, into: int, depth: int) -> None:
        name = os.path.basename(path)
        kind = stat.S_IFMT(found.info.st_mode)
        if kind == stat.S_IFDIR:
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=into)
            with (
                contextlib.suppress(NotADirectoryError, FileNotFoundError),
                _opened(name, into) as fd,
            ):
                self.copy_directory(path, found, fd, depth + 1)
        elif kind in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFIFO):
            self.has_copied = True
            staged = self._stage(path, found)
            with contextlib.suppress(FileExistsError, FileNotFoundError):
                os.link(staged, name, dst_dir_fd=into, follow_symlinks=False)

    def _stage(self, path: str, found: Found) -> str:
        """Return a finished copy of a file. All the names of one file get the same copy."""
        inode = (found.layers[0], found.info.st_ino)
        if inode in self._staged:
            return self._staged[inode]
        source = found.layers[0] + path
        staged = self._staged[inode] = f"{self._staging}/{len(self._staged)}"
        self._spare_bytes -= found.info.st_size
        if self._spare_bytes < 0:
            raise NoCapacity("the node's disk has no room for the files that a volume starts with")
        if stat.S_ISFIFO(found.info.st_mode):
            os.mkfifo(staged)
        else:
            shutil.copyfile(source, staged, follow_symlinks=False)
        _copy_metadata(source, found.info, staged)
        return staged


@contextlib.contextmanager
def _opened(name: str | Path, parent: int | None = None) -> Iterator[int]:
    fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        yield fd
    finally:
        os.close(fd)


def _fill(
    directory: Path, layers: Sequence[str], path: str, left_out: Collection[str], spare_bytes: float
) -> None:
    directory.mkdir(0o700, exist_ok=True)
    if not (directory / VOLUME_FILES).exists():
        (directory / VOLUME_FILES).mkdir()
        (directory / VOLUME_FILES).chmod(0o755)
    view = LayerView(layers)
    found = view.find(path)
    if found is None or (directory / _FILLED).exists():
        return
    staging = directory / _STAGING
    remove_tree(staging)
    staging.mkdir(0o700)
    try:
        filling = _Filling(view, staging, left_out, spare_bytes)
        with _opened(directory / VOLUME_FILES) as fd:
            filling.copy_directory(path, found, fd)
    finally:
        remove_tree(staging)
    if filling.has_copied:
        (directory / _FILLED).touch()


@dataclass
class _Volume:
    users: int = 0
    filling: trio.Lock = field(default_factory=trio.Lock)


class Volumes:
    """Makes one shard's volumes, and discards each when the last sandbox that has it has gone.

    A volume is a directory beside those of the containers. Its files have their ids as sandboxes
    see them, and each sandbox mounts it through its own id map, as it does a layer.
    """

    def __init__(self, parent: Path, discard: Callable[[Path], None]) -> None:
        self._parent = parent
        self._discard = discard
        self._volumes: dict[str, _Volume] = {}

    def path_of(self, name: str) -> str:
        return f"{self._parent}/{name}"

    def hold(self, names: Iterable[str]) -> None:
        for name in names:
            self._volumes.setdefault(name, _Volume()).users += 1

    def release(self, names: Iterable[str]) -> None:
        for name in names:
            self._volumes[name].users -= 1
            if not self._volumes[name].users:
                del self._volumes[name]
                self._discard(self._parent / name)

    async def prepare(
        self,
        name: str,
        layers: Sequence[str],
        path: str,
        left_out: Collection[str],
        spare_bytes: float,
    ) -> None:
        """Make a volume that is held. Unless an image has filled it, copy the layers' `path` in."""
        async with self._volumes[name].filling:
            try:
                await run_blocking(_fill, self._parent / name, layers, path, left_out, spare_bytes)
            except OSError as error:
                raise Unavailable(f"cannot make a volume: {error}") from None
