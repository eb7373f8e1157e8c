"""Works out what an overlay of some mounted layers would show, without mounting one.

Lookups block. Paths start with a slash, and the root is the empty string.
"""

import functools
import os
import stat
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from dsec.lazyfs.building.tree import OPAQUE
from libdsec.rooted_paths import resolve

OWN_MOUNT_POINTS = ("/dev", "/proc", "/sys", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf")
"""Every sandbox has mounts of its own at these paths, and makes those that its image lacks."""


def is_whiteout(info: os.stat_result) -> bool:
    return stat.S_ISCHR(info.st_mode) and not info.st_rdev


def ancestors_of(path: str) -> list[str]:
    """Return the directories above a path, from the top down, leaving out the root."""
    names = path.split("/")
    return ["/".join(names[:end]) for end in range(2, len(names))]


def is_within(path: str, tops: Collection[str]) -> bool:
    """Return whether a path is one of `tops`, or lies below one."""
    return any(each in tops for each in (path, *ancestors_of(path)))


@functools.lru_cache(maxsize=256)
def linked_files(layer: str) -> list[list[str]]:
    """Return the paths of each file in a mounted layer that has several hard links."""
    names = defaultdict[int, list[str]](list)
    left = [""]
    while left:
        directory = left.pop()
        with os.scandir(layer + directory) as entries:
            for entry in entries:
                path = f"{directory}/{entry.name}"
                if entry.is_dir(follow_symlinks=False):
                    left.append(path)
                else:
                    names[entry.inode()].append(path)
    return [each for each in names.values() if len(each) > 1]


class Found(NamedTuple):
    """An entry of the merged tree: its metadata, and the layers that provide it."""

    info: os.stat_result
    layers: list[str]
    """The layers are topmost first. Only a directory can be in several."""


class LayerView:
    """The merged tree of some mounted layers. It caches every lookup."""

    def __init__(self, directories: Sequence[str]) -> None:
        """Take the directories at which the layers are mounted, lowest first."""
        self._layers = [*reversed(directories)]
        self._found: dict[str, Found | None] = {}

    def _directories(self, path: str) -> list[str]:
        if not path:
            return self._layers
        found = self.find(path)
        return found.layers if found and stat.S_ISDIR(found.info.st_mode) else []

    def _look_up(self, path: str) -> Found | None:
        found = None
        parent, _, name = path.rpartition("/")
        if len(os.fsencode(name)) > 255:
            return None
        for layer in self._directories(parent):
            try:
                info = os.lstat(layer + path)
            except FileNotFoundError:
                continue
            if not stat.S_ISDIR(info.st_mode):
                return found or (None if is_whiteout(info) else Found(info, [layer]))
            found = found or Found(info, [])
            found.layers.append(layer)
            if OPAQUE.decode() in os.listxattr(layer + path):
                break
        return found

    def find(self, path: str) -> Found | None:
        """Return the entry at a path, or None if there is none. No link is followed."""
        if path in self._found:
            return self._found[path]
        end = 0
        while end < len(path):
            end = (path + "/").index("/", end + 1)
            if (start := path[:end]) not in self._found:
                self._found[start] = self._look_up(start)
            if self._found[start] is None:
                return None
        return self._found.get(path)

    def names_in(self, path: str) -> list[str]:
        names = {name for layer in self._directories(path) for name in os.listdir(layer + path)}
        return sorted(name for name in names if self.find(f"{path}/{name}"))

    def read_link(self, path: str) -> str | None:
        found = self.find(path)
        if found and stat.S_ISLNK(found.info.st_mode):
            return os.readlink(found.layers[0] + path)
        return None

    def resolve(self, path: str, on_link: Callable[[str], object] = lambda link: None) -> str:
        """Return a path with its links followed, and call `on_link` with each link on the way."""

        def read_link(link: str) -> str | None:
            if (target := self.read_link(link)) is not None:
                on_link(link)
            return target

        return resolve(path, read_link)

    def linked_files(self) -> Iterator[list[str]]:
        """Yield, for each file with several hard links, those of its paths that are visible."""
        for layer in self._layers:
            for names in linked_files(layer):
                yield [
                    each for each in names if (found := self.find(each)) and found.layers == [layer]
                ]
