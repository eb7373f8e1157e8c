"""Mounts each layer once, in the daemon's private mount namespace."""

import contextlib
import errno
import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import trio

from dsec.dsecd import _native
from dsec.dsecd._native import lib
from dsec.dsecd.common.blocking import run_blocking, run_cleanup
from dsec.dsecd.common.single_flight import Report
from dsec.lazyfs.building.erofs import Inode
from dsec.lazyfs.cache import CacheDirectory
from dsec.lazyfs.erofs_mount import FLAGS, mount_erofs, mount_served, mount_tree
from dsec.lazyfs.server_client import LayerServerClient, RunningServer
from libdsec.errors import Unavailable, Unsupported
from libdsec.results import Progress


def _mount_overlay(directories: Sequence[str], target: Path) -> None:
    """Mount an overlay by descriptors, since the paths would not fit in its options."""
    with contextlib.ExitStack() as stack:
        paths = []
        for directory in reversed(directories):
            fd = os.open(directory, os.O_PATH)
            stack.callback(os.close, fd)
            paths.append(f"/proc/self/fd/{fd}")
        options = f"lowerdir={':'.join(paths)}".encode()
        _native.mount(Path("overlay"), target, "overlay", FLAGS | lib.MS_NOSUID, options)


@dataclass(eq=False)
class Mount:
    """One mounted layer or overlay, with a count of its users."""

    digest: str | None
    directory: str = ""
    file: str = ""
    """The file that is mounted, which a VM can map."""
    server: RunningServer | None = None
    """The layer server that answers its reads, or None if it is mounted from a local file."""
    users: int = 1
    release_file: Callable[[], object] = lambda: None
    """Unlocks the mounted file in the cache, or removes the file if it is temporary."""
    lock: trio.Lock = field(default_factory=trio.Lock)


class LayerMounts:
    """Mounts layers, shares each mount among its users, and unmounts it after the last."""

    def __init__(
        self, cache: CacheDirectory, server_client: LayerServerClient, directory: Path, prefix: str
    ) -> None:
        """All the daemon's processes mount in `directory`. This one's names start with `prefix`."""
        self._prefix = prefix
        self.cache = cache
        self._server_client = server_client
        self._directory = directory
        self.by_digest: dict[str, Mount] = {}
        self._numbers = itertools.count()

    async def acquire(self, digest: str, report: Report) -> Mount:
        """Return a stored layer's mount, fetching and mounting it if need be. Release it later."""
        mount = self.by_digest.get(digest)
        if mount is None or self._is_outdated(mount, digest):
            mount = self.by_digest[digest] = Mount(digest)
        else:
            mount.users += 1
        try:
            async with mount.lock:
                if not mount.directory and not await self._mount_sealed(mount, digest):
                    await self._fetch_and_mount(mount, digest, report)
        except BaseException:
            await self.release(mount)
            raise
        return mount

    def _is_outdated(self, mount: Mount, digest: str) -> bool:
        """Say whether a mount goes through a layer server that has died, or is no longer needed."""
        if mount.server is None:
            return False
        return mount.server is not self._server_client.running or self.cache.has_sealed(digest)

    def not_sealed(self, digests: list[str]) -> list[str]:
        """Return those of the layers that the cache does not hold complete and verified."""
        return [digest for digest in digests if not self.cache.has_sealed(digest)]

    def keep_cached(self, digest: str) -> Mount:
        """Keep a layer that an earlier daemon has mounted from being evicted."""
        mount = Mount(None)
        with contextlib.suppress(OSError):
            if (fd := self.cache.open_sealed(digest)) is not None:
                with open(fd, "rb"):
                    mount.release_file = _native.keep_open(fd)
        return mount

    async def mount_tree(self, tree: Inode) -> Mount:
        """Mount a tree that holds only directories, such as a fix-up layer."""
        mount = Mount(None)

        def write_and_mount(target: Path) -> None:
            file = target.with_suffix(".erofs")
            mount.file = str(file)
            mount.release_file = lambda: file.unlink(missing_ok=True)
            mount_tree(tree, target)

        try:
            await self._mount(mount, write_and_mount)
        except BaseException:
            mount.release_file()
            raise
        return mount

    async def mount_overlay(self, directories: Sequence[str]) -> Mount:
        """Mount a read-only overlay of the directories, which are given lowest first."""
        mount = Mount(None)
        await self._mount(mount, lambda target: _mount_overlay(directories, target))
        return mount

    async def mount_file(self, file: Path) -> Mount:
        mount = Mount(None)
        await self._mount(mount, lambda target: mount_erofs(file, target))
        return mount

    async def _mount_sealed(self, mount: Mount, digest: str) -> bool:
        if (fd := await run_blocking(self.cache.open_sealed, digest)) is None:
            return False
        with open(fd, "rb"):
            _native.mark_read(fd)
            mount.release_file = _native.keep_open(fd)
            mount.file = str(self.cache.sealed_path(digest))
            await self._mount(
                mount, lambda target: mount_erofs(Path(f"/proc/self/fd/{fd}"), target)
            )
        return True

    async def _fetch_and_mount(self, mount: Mount, digest: str, report: Report) -> None:
        server = await self._server_client.start()
        async with self._server_client.request(
            "open",
            lambda sizes: report(Progress("fetching", *sizes)),
            digest=digest,
            whole=not self._server_client.is_lazy,
        ) as (is_sealed, metadata_bytes):
            if is_sealed and await self._mount_sealed(mount, digest):
                return
            if not self._server_client.is_lazy:
                raise Unavailable(f"the layer {digest} has been changed in the cache")
            file = server.files / digest.removeprefix("sha256:")
            await self._mount(mount, lambda target: mount_served(file, metadata_bytes, target))
            mount.server = server
            mount.file = str(file)

    async def _mount(self, mount: Mount, do: Callable[[Path], object]) -> None:
        target = self._directory / f"{self._prefix}layer-{next(self._numbers)}"

        def make() -> None:
            target.mkdir()
            try:
                do(target)
            except BaseException:
                target.rmdir()
                raise

        try:
            await run_blocking(make)
        except OSError as error:
            if error.errno == errno.ENODEV:
                raise Unsupported("this kernel lacks EROFS; try `modprobe erofs`") from None
            raise Unavailable(f"cannot mount the layer {mount.digest}: {error}") from None
        mount.directory = str(target)

    async def release(self, mount: Mount) -> None:
        """Drop one use of a mount, and unmount it after the last.

        A sandbox has its own copy of the mount, which keeps the layer until the sandbox ends.
        """

        def unmount() -> None:
            if mount.directory:
                _native.unmount(Path(mount.directory))
                os.rmdir(mount.directory)

        mount.users -= 1
        if mount.users:
            return
        if mount.digest and self.by_digest.get(mount.digest) is mount:
            del self.by_digest[mount.digest]
        with trio.CancelScope(shield=True), contextlib.suppress(OSError):
            await run_cleanup(unmount)
        mount.release_file()

    def unmount_all(self) -> None:
        """Unmount what is still in use, as by function calls, or what a predecessor has left."""
        for target in self._directory.glob(f"{self._prefix}*"):
            with contextlib.suppress(OSError):  # it is a file, or has just been unmounted
                _native.unmount(target)
