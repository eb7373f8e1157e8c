"""From `protected_paths` and `hidden_paths` to the real paths in a root that have to be covered."""

import functools
import posixpath
from collections.abc import Sequence

import trio

from dsec.isolation.backend import Guards
from dsec.lazyfs.layer_view import LayerView, is_within, ways_to
from libdsec import checks
from libdsec.errors import InvalidArgument, Unavailable

MAX_PATHS, _MAX_MOUNTS, _MAX_BYTES = 128, 512, 64 << 10
_NOT_ON_DISK = ("/dev", "/proc", "/sys")


def checked(name: str, value: object) -> list[str]:
    paths = [
        checks.text(f"a path in {name}", each) for each in checks.items(name, value, MAX_PATHS)
    ]
    for path in paths:
        if not posixpath.isabs(path):
            raise InvalidArgument(f"{name} has {path!r}, which does not start with /")
    return paths


def _outermost(paths: set[str]) -> list[str]:
    return sorted(each for each in paths if not paths.intersection(ways_to(each)))


def _covered(view: LayerView, name: str, paths: Sequence[str], pinned: set[str]) -> list[str]:
    real = set()
    for path in paths:
        found = view.resolve(path, pinned.add)
        if not found or is_within(found, _NOT_ON_DISK):
            raise InvalidArgument(f"{name} has {path!r}; it cannot be /, or in /dev, /proc or /sys")
        if view.find(found) is None:
            raise InvalidArgument(f"{name} has {path!r}, which the image and its layers lack")
        real.add(found)
    for names in view.linked_files() if real else ():  # any name of a file leads to its content
        if any(is_within(each, real) for each in names):
            real.update(each for each in names if not is_within(each, _NOT_ON_DISK))
    return _outermost(real)


@functools.lru_cache(maxsize=256)
def _find(folders: tuple[str, ...], protected: tuple[str, ...], hidden: tuple[str, ...]) -> Guards:
    view, pinned = LayerView(folders), set[str]()
    unreadable = _covered(view, "hidden_paths", hidden, pinned)
    unchangeable = _covered(view, "protected_paths", protected, pinned)
    pinned.update(*map(ways_to, [*pinned, *unreadable, *unchangeable]))
    guards = Guards(sorted(pinned, reverse=True), unchangeable, unreadable)
    every = [path for paths in guards for path in paths]
    if (
        len(every) > _MAX_MOUNTS
        or sum(len(each.encode(errors="replace")) for each in every) > _MAX_BYTES
    ):
        raise InvalidArgument(
            f"with their folders and hard links, the guarded paths come to {len(every)}; "
            f"the limit is {_MAX_MOUNTS}, and {_MAX_BYTES} bytes"
        )
    return guards


async def find(folders: list[str], protected: list[str], hidden: list[str]) -> Guards:
    if not (protected or hidden):
        return Guards()
    try:
        return await trio.to_thread.run_sync(_find, (*folders,), (*protected,), (*hidden,))
    except (OSError, RuntimeError) as error:
        raise Unavailable(f"cannot read the layers' folders: {error}") from None
