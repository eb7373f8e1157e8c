"""Makes a stack of layers look as it would if the layers were unpacked one over another.

Where an overlay would show the wrong metadata for a directory, a fix-up layer corrects it. Where a
directory would hide a lower layer's symbolic link, the stack is refused.
"""

import contextlib
import os
import stat
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dsec.lazyfs.building.erofs import Inode
from dsec.lazyfs.building.tree import IMPLIED, OPAQUE
from libdsec.errors import InvalidArgument

_OVERLAY = "trusted.overlay."


class Part(NamedTuple):
    """One mounted layer of a stack."""

    directory: str
    """The path at which the layer is mounted."""
    name: str
    """The name of the image, or of the entry in `layers`, that the layer came with."""


class _Open(NamedTuple):
    fd: int
    name: str


def _directory_inode(fd: int) -> Inode:
    info = os.fstat(fd)
    names = (name for name in os.listxattr(fd) if not name.startswith(_OVERLAY))
    xattrs = {os.fsencode(name): os.getxattr(fd, name) for name in names}
    return Inode(info.st_mode, info.st_uid, info.st_gid, info.st_mtime_ns, xattrs, entries={})


def _has(fd: int, mark: bytes) -> bool:
    return mark.decode() in os.listxattr(fd)


@contextlib.contextmanager
def _merged(parents: Sequence[_Open], name: str, path: str) -> Iterator[list[_Open]]:
    """Open and yield the directories of this name that the overlay merges, topmost first."""
    found: list[_Open] = []
    try:
        for parent in parents:
            try:
                kind = stat.S_IFMT(os.stat(name, dir_fd=parent.fd, follow_symlinks=False).st_mode)
            except FileNotFoundError:
                continue
            if kind == stat.S_IFLNK and found and found[-1].name != parent.name:
                target = os.readlink(name, dir_fd=parent.fd)
                there = os.path.normpath(os.path.join(os.path.dirname(path), target))
                raise InvalidArgument(
                    f"{found[-1].name} has the directory {path!r}, which would hide the link to "
                    f"{target!r} that {parent.name} has; build it with those files in {there!r}"
                )
            if kind != stat.S_IFDIR:
                break
            fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent.fd)
            found.append(_Open(fd, parent.name))
            if _has(fd, OPAQUE):
                break
        yield found
    finally:
        for each in found:
            os.close(each.fd)


def _fix_up(directories: Sequence[_Open], path: str) -> dict[bytes, Inode]:
    """Return the entries that the fix-up layer needs in this directory."""
    lowest = directories[-1].name
    upper = (each.fd for each in directories if each.name != lowest)
    names = {
        entry.name
        for fd in upper
        for entry in os.scandir(fd)
        if entry.is_dir(follow_symlinks=False)
    }
    entries = {}
    for name in sorted(names):
        with _merged(directories, name, f"{path}/{name}") as merged:
            if len(merged) < 2:
                continue
            shown = _directory_inode(merged[0].fd)
            wanted = _directory_inode(
                next((e for e in merged if not _has(e.fd, IMPLIED)), merged[-1]).fd
            )
            wanted.entries = _fix_up(merged, f"{path}/{name}")
            if wanted.entries or any(
                getattr(shown, field) != getattr(wanted, field)
                for field in ("mode", "uid", "gid", "xattrs")
            ):
                entries[os.fsencode(name)] = wanted
    return entries


def fixup_layer(parts: Sequence[Part]) -> Inode | None:
    """Return the tree of a layer that corrects directories' metadata, or None if none is needed.

    An overlay shows a directory's topmost owner and mode, so a layer that is built at /tmp/x would
    replace those of /tmp. The fix-up layer goes on top and puts them back.

    `parts` are lowest first. This function blocks.
    """
    with contextlib.ExitStack() as stack:
        roots = []
        for part in reversed(parts):
            roots.append(_Open(os.open(part.directory, os.O_RDONLY | os.O_DIRECTORY), part.name))
            stack.callback(os.close, roots[-1].fd)
        entries = _fix_up(roots, "")
    return Inode(stat.S_IFDIR | 0o755, entries=entries) if entries else None
