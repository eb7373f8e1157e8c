"""Turns `protected_paths` and `hidden_paths` into the real paths that mounts have to cover."""

import functools
import posixpath
from collections.abc import Sequence

from dsec.dsecd.common.blocking import run_blocking
from dsec.isolation.backend import Guards
from dsec.lazyfs.layer_view import LayerView, ancestors_of, is_within
from libdsec import checks
from libdsec.errors import InvalidArgument, Unavailable

MAX_PATHS = 128
_MAX_MOUNTS = 512
_MAX_BYTES = 64 << 10
_NOT_ON_DISK = ("/dev", "/proc", "/sys")


def checked(name: str, value: object) -> list[str]:
    """Check the argument `name`, which is a list of absolute paths."""
    paths = [
        checks.text(f"a path in {name}", each) for each in checks.items(name, value, MAX_PATHS)
    ]
    for path in paths:
        if not posixpath.isabs(path):
            raise InvalidArgument(f"{name} has {path!r}, which does not start with /")
    return paths


def _outermost(paths: set[str]) -> list[str]:
    """Return the paths that are not inside another of them."""
    return sorted(each for each in paths if not paths.intersection(ancestors_of(each)))


def _covered(view: LayerView, name: str, paths: Sequence[str], pinned: set[str]) -> list[str]:
    """Return the real paths behind `paths`, with every hard link to a file within them.

    The symbolic links on the way are added to `pinned`, since they must not be replaced either.
    """
    real = set()
    for path in paths:
        found = view.resolve(path, pinned.add)
        if not found or is_within(found, _NOT_ON_DISK):
            raise InvalidArgument(f"{name} has {path!r}; it cannot be /, or in /dev, /proc or /sys")
        if view.find(found) is None:
            raise InvalidArgument(f"{name} has {path!r}, which the image and its layers lack")
        real.add(found)
    if not real:
        return []
    for names in view.linked_files():  # any name of a file leads to its content
        if any(is_within(each, real) for each in names):
            real.update(each for each in names if not is_within(each, _NOT_ON_DISK))
    return _outermost(real)


@functools.lru_cache(maxsize=256)
def _find(
    directories: tuple[str, ...], protected: tuple[str, ...], hidden: tuple[str, ...]
) -> Guards:
    view = LayerView(directories)
    pinned: set[str] = set()
    unreadable = _covered(view, "hidden_paths", hidden, pinned)
    unchangeable = _covered(view, "protected_paths", protected, pinned)
    for path in [*pinned, *unreadable, *unchangeable]:
        pinned.update(ancestors_of(path))  # or a directory on the way could be renamed
    guards = Guards(tuple(sorted(pinned, reverse=True)), tuple(unchangeable), tuple(unreadable))
    every = [path for paths in guards for path in paths]
    size = sum(len(each.encode(errors="replace")) for each in every)
    if len(every) > _MAX_MOUNTS or size > _MAX_BYTES:
        raise InvalidArgument(
            f"with their directories and hard links, the guarded paths come to {len(every)}; "
            f"the limit is {_MAX_MOUNTS}, and {_MAX_BYTES} bytes"
        )
    return guards


async def find(directories: list[str], protected: list[str], hidden: list[str]) -> Guards:
    """Return the guards for a root that consists of these layers' directories."""
    if not (protected or hidden):
        return Guards()
    try:
        return await run_blocking(_find, tuple(directories), tuple(protected), tuple(hidden))
    except (OSError, RecursionError) as error:  # the second, for a very deep path
        raise Unavailable(f"cannot read the layers' directories: {error}") from None
