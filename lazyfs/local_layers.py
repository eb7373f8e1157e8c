"""The layers that forks start from. They stay on the node, for as long as a sandbox uses them."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from pathlib import Path

import trio

from dsec.lazyfs.mounts import LayerMounts, Mount


class LocalLayers:
    """Counts the users of each local layer, and removes the layer after its last user.

    The manifests of sandboxes' earlier copies are kept and counted in the same way.
    """

    def __init__(self, directory: Path, mounts: LayerMounts, nursery: trio.Nursery) -> None:
        directory.mkdir(mode=0o700, exist_ok=True)
        self._directory = directory
        self._mounts = mounts
        self._nursery = nursery
        self._users = Counter[str]()
        self._mounted: dict[str, Mount] = {}
        self._locks = defaultdict[str, trio.Lock](trio.Lock)

    def file(self, name: str) -> str:
        return str(self._directory / name)

    def size(self, name: str) -> int:
        return (self._directory / name).stat().st_size

    def add(self, name: str, file: Path) -> None:
        """Move a finished layer's file into place. The caller must hold the name already."""
        file.rename(self._directory / name)

    def hold(self, names: Iterable[str]) -> None:
        self._users.update(names)

    @contextlib.contextmanager
    def held(self, names: Sequence[str]) -> Iterator[None]:
        self.hold(names)
        try:
            yield
        finally:
            self.release(names)

    async def mount(self, name: str) -> str:
        """Mount a layer that is held, unless it is mounted already, and return its directory."""
        if name not in self._mounted:
            async with self._locks[name]:
                if name not in self._mounted:
                    self._mounted[name] = await self._mounts.mount_file(self._directory / name)
        return self._mounted[name].directory

    def release(self, names: Iterable[str]) -> None:
        for name in names:
            self._users[name] -= 1
            if not self._users[name]:
                del self._users[name]
                self._locks.pop(name, None)
                # The mount keeps the file's blocks, so freeing them is not our wait.
                with contextlib.suppress(OSError):
                    (self._directory / name).unlink()
                if mount := self._mounted.pop(name, None):
                    self._nursery.start_soon(self._mounts.release, mount)

    @property
    def names_in_use(self) -> set[str]:
        return {*self._users}

    async def remove_unused(self, ask_all: Callable[[], Awaitable[set[str]]]) -> None:
        """Delete the layers that are not among the `names_in_use` of any shard.

        A name is held before its file is made, so the files are listed first.
        """
        files = [*self._directory.iterdir()]
        in_use = await ask_all()
        for file in files:
            if file.name not in in_use:
                file.unlink(missing_ok=True)
