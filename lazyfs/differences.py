"""Compares a stack of mounted layers with the same stack under further layers. All this blocks."""

import filecmp
import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dsec.lazyfs.layer_view import OWN_MOUNT_POINTS, Found, LayerView, is_within
from libdsec.errors import InvalidArgument

MAX_DIFFERENCES = 200_000
MAX_NAME_BYTES = 32 << 20
"""For all the paths that a comparison looks at, each of which it keeps in memory."""
MAX_TEXT_BYTES = 256 << 10
"""A larger file counts as binary."""
MAX_CONTENT_BYTES = 64 << 20
"""Once a comparison has read this much text, all further files count as binary."""

_MAX_PATH_BYTES = 3500
"""Nothing below a longer path is looked at, as the kernel would soon refuse the whole path."""


@dataclass(frozen=True)
class Difference:
    """A path with its mode on each side, which is 0 where it does not exist."""

    path: bytes
    old_mode: int
    new_mode: int
    old: bytes | None
    new: bytes | None
    """A file's text or a link's target. This is None if it is binary, or was not asked for."""


def _differs(path: str, old: Found | None, new: Found | None) -> bool:
    """Say whether anything but the times has changed."""
    if not (old and new):
        return bool(old or new)
    one, other = (
        (x.info.st_mode, x.info.st_uid, x.info.st_gid, x.info.st_rdev) for x in (old, new)
    )
    if one != other:
        return True
    files = (old.layers[0] + path, new.layers[0] + path)
    if stat.S_ISLNK(old.info.st_mode):
        return os.readlink(files[0]) != os.readlink(files[1])
    return stat.S_ISREG(old.info.st_mode) and not filecmp.cmp(*files, shallow=False)


class _Comparison:
    def __init__(self, image: Sequence[str], changes: Sequence[str], content_bytes: int) -> None:
        self._layers = [*image, *changes]
        self._before = LayerView(image)
        self._after = LayerView(self._layers)
        self._content_bytes = content_bytes
        self._name_bytes = MAX_NAME_BYTES

    def _text(self, path: str, found: Found | None) -> bytes | None:
        if found and stat.S_ISLNK(found.info.st_mode):
            self._content_bytes -= found.info.st_size
            is_wanted = self._content_bytes >= 0
            return os.fsencode(os.readlink(found.layers[0] + path)) if is_wanted else None
        if not (found and stat.S_ISREG(found.info.st_mode) and found.info.st_size):
            return b""
        if found.info.st_size > min(MAX_TEXT_BYTES, self._content_bytes):
            return None
        with open(found.layers[0] + path, "rb") as file:
            content = file.read()
        self._content_bytes -= len(content)
        return None if b"\0" in content else content

    def below(self, top: str) -> Iterator[Difference]:
        left = [top]
        while left:
            path = left.pop()
            old, new = self._before.find(path), self._after.find(path)
            is_untouched = old and new and old.layers == new.layers
            if is_untouched or path in OWN_MOUNT_POINTS:
                continue
            if _differs(path, old, new):
                yield Difference(
                    path=os.fsencode(path),
                    old_mode=old.info.st_mode if old else 0,
                    new_mode=new.info.st_mode if new else 0,
                    old=self._text(path, old),
                    new=self._text(path, new),
                )
            if len(os.fsencode(path)) <= _MAX_PATH_BYTES:
                left += reversed(self._paths_in(path, old, new))

    def _paths_in(self, path: str, old: Found | None, new: Found | None) -> list[str]:
        """Return what any layer has in a directory, which includes names that are deleted."""
        directories = [] if path else self._layers
        for found in (old, new):
            if found and stat.S_ISDIR(found.info.st_mode):
                directories = [*directories, *found.layers]
        names = {name for each in {*directories} for name in os.listdir(each + path)}
        self._name_bytes -= sum(len(path) + len(name) for name in names)
        if self._name_bytes < 0:
            raise InvalidArgument(f"the changed paths take over {MAX_NAME_BYTES} bytes")
        return [f"{path}/{name}" for name in sorted(names)]


def find(
    image: Sequence[str], changes: Sequence[str], paths: Sequence[str], *, with_content: bool
) -> list[Difference]:
    """Return what the layers `changes` alter at or below any of `paths`, which are absolute."""
    comparison = _Comparison(image, changes, MAX_CONTENT_BYTES if with_content else 0)
    # Links are followed as the image has them, so that the agent cannot lead a look astray.
    tops = {*map(LayerView(image).resolve, paths)}
    if "" in tops:
        tops = {""}
    found: list[Difference] = []
    for top in sorted(each for each in tops if not is_within(each, tops - {each})):
        for difference in comparison.below(top):
            if len(found) == MAX_DIFFERENCES:
                raise InvalidArgument(f"there are over {MAX_DIFFERENCES} changes; give paths")
            found.append(difference)
    return found
