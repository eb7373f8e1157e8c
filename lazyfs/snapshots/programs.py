"""Finds changes to the system's programs in an overlay's upper directory, which is hostile."""

import contextlib
import itertools
import os
from collections.abc import Sequence

from dsec.lazyfs.layer_view import LayerView, ancestors_of
from dsec.lazyfs.snapshots.inodes import DIRECTORY, Directory, descend

_DIRECTORIES = ("/bin", "/sbin", "/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin")
_PRELOAD = "/etc/ld.so.preload"
_WAYS = {way for each in _DIRECTORIES for way in (*ancestors_of(each), each)}
_REPLACED = {"trusted.overlay.opaque", "trusted.overlay.redirect"}
_MAX_ENTRIES = 100_000


def _walk(directory: Directory, path: str, found: list[str]) -> None:
    if _REPLACED.intersection(os.listxattr(directory.fd)):
        found.append(path)
    if path in _DIRECTORIES:
        with os.scandir(directory.fd) as entries:
            found += (f"{path}/{each.name}" for each in itertools.islice(entries, _MAX_ENTRIES))
        return
    for way in sorted(each for each in _WAYS if each.rpartition("/")[0] == path):
        with contextlib.ExitStack() as stack, contextlib.suppress(FileNotFoundError):
            try:
                _walk(descend(directory, way.removeprefix(path), stack), way, found)
            except NotADirectoryError:
                found.append(way)


def touched(upper: str) -> list[str]:
    """Return the changed paths in the directories of programs, and any directory replaced whole."""
    found: list[str] = []
    with contextlib.ExitStack() as stack:
        fd = os.open(upper, DIRECTORY)
        stack.callback(os.close, fd)
        _walk(Directory(fd, 0), "", found)
        with contextlib.suppress(OSError):
            directory, name = os.path.split(_PRELOAD)
            os.stat(
                name, dir_fd=descend(Directory(fd, 0), directory, stack).fd, follow_symlinks=False
            )
            found.append(_PRELOAD)
    return found


def of_the_image(image: LayerView, paths: Sequence[str]) -> list[str]:
    """Return those of the paths that replace, remove or shadow a program of the image.

    A new program, such as pip installs, does none of these.
    """
    directories = {image.resolve(each) for each in _DIRECTORIES}
    names = {name for each in directories for name in image.names_in(each)}
    return [
        path
        for path in paths
        if path == _PRELOAD
        or (image.find(path) if path in _WAYS else path.rpartition("/")[2] in names)
    ]
