"""Reads an overlay's upper directory, and any layers right below it, into the tree of one layer.

Two things are not in the upper directory, and are taken from the overlay's view: what a renamed
directory of a layer holds, and the other names of a layer's file that has been changed by one.

The tree is hostile. Each name is one step below an open directory, and no link is followed.
"""

import contextlib
import errno
import functools
import os
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from dsec.lazyfs.building.erofs import Inode
from dsec.lazyfs.building.tree import HAS_WHITEOUTS, MAX_DEPTH, OPAQUE
from dsec.lazyfs.layer_view import ancestors_of, is_whiteout, linked_files
from dsec.lazyfs.snapshots.inodes import (
    DIRECTORY,
    Directory,
    Refused,
    Spool,
    descend,
    directory_inode,
)
from dsec.lazyfs.snapshots.residue import Rules
from dsec.lazyfs.snapshots.tracking import Tracker

_REDIRECT = "trusted.overlay.redirect"


def _stat(directory: Directory, name: str) -> os.stat_result:
    return os.stat(name, dir_fd=directory.fd, follow_symlinks=False)


def read_link(root: Directory, path: str) -> str | None:
    """Return the target of the link at a path, or None if no link is there."""
    parent, _, name = path.rpartition("/")
    try:
        with contextlib.ExitStack() as stack:
            return os.readlink(name, dir_fd=descend(root, parent, stack).fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
            raise
    return None


def add_missing_directories(directory: Inode, other: Inode) -> None:
    """Merge the directories of the tree `other` into `directory`, wherever that lacks them."""
    if directory.entries is not None and OPAQUE not in (directory.xattrs or {}):
        for name, child in (other.entries or {}).items():
            if directory.entries.setdefault(name, child) is not child:
                add_missing_directories(directory.entries[name], child)


@functools.lru_cache(maxsize=256)
def _linked_names(layer: str) -> dict[str, list[str]]:
    """Return the names of a mounted layer's hard-linked files, grouped by directory."""
    linked = defaultdict[str, list[str]](list)
    for directory, _, name in (
        path.rpartition("/") for each in linked_files(layer) for path in each
    ):
        linked[directory].append(name)
    return linked


class Changes:
    """Reads a sandbox's changes into a tree of inodes, and copies their content to a spool.

    `below` are the directories of the layers that the new one will lie on. What a `tracker`
    finds unchanged is not read, and is in the tree as a placeholder.
    """

    def __init__(
        self,
        spool: Spool,
        view: Directory | None,
        below: Sequence[str],
        rules: Rules | None,
        max_files: int,
        is_wanted: Callable[[str], bool] = lambda path: True,
        tracker: Tracker | None = None,
    ) -> None:
        self._tracker = tracker
        self.entries = 0
        self.dropped: list[tuple[str, str]] = []
        self._spool = spool
        self._view = view
        self._below = below
        self._rules = rules
        self._max_files = max_files
        self._is_wanted = is_wanted
        self._linked: dict[tuple[int, int], Inode] = {}
        self._unseen_names: dict[tuple[int, int], int] = {}
        self._seen_outside_view: set[tuple[int, int]] = set()

    def read(self, directories: list[Directory]) -> Inode:
        """Return the tree that these directories make when merged. They are given topmost first."""
        root = Inode(stat.S_IFDIR | 0o755, entries={})
        self._fill(root, directories, "", None, is_merged=True)
        return root

    def _fill(
        self,
        inode: Inode,
        directories: list[Directory],
        path: str,
        verdict: str | None,
        is_merged: bool,
    ) -> None:
        assert inode.entries is not None
        holders = defaultdict[str, list[Directory]](list)
        for directory in directories:
            for name in os.listdir(directory.fd):
                holders[name].append(directory)
        for name in sorted(holders):
            inner = f"{path}/{name}"
            if not self._is_wanted(inner):
                continue
            self._count(1)
            info = _stat(holders[name][0], name)
            why = self._rules.verdict(inner, verdict) if self._rules else None
            if is_whiteout(info):
                is_spent = len(holders[name]) > 1 and not self._mode_below(inner)
                child = None
                hides = is_merged and not is_spent
            elif stat.S_ISDIR(info.st_mode):
                child, hides = self._directory(holders[name], inner, why, is_merged)
            elif stat.S_ISSOCK(info.st_mode):
                self.dropped.append((inner, why or "socket"))
                child = None
                hides = is_merged and bool(self._mode_below(inner))
            else:
                child = self._file(holders[name][0], inner, info, why)
                hides = bool(why) and is_merged and self._stays_hidden(holders[name], inner, why)
            if hides:
                child = Inode(stat.S_IFCHR)
                inode.xattrs = {**(inode.xattrs or {}), HAS_WHITEOUTS: b""}
            if child:
                inode.entries[os.fsencode(name)] = child

    def _count(self, entries: int) -> None:
        self.entries += entries
        if self.entries > self._max_files:
            raise Refused(f"there are over {self._max_files} changes (max_image_files)")

    def _merge(
        self, parents: list[Directory], path: str, stack: contextlib.ExitStack
    ) -> tuple[list[Directory], bool]:
        """Open the directories that make up a path, and say whether they hide the layers below."""
        name = path.rpartition("/")[2]
        found: list[Directory] = []
        for parent in parents:
            if not stat.S_ISDIR(_stat(parent, name).st_mode):
                return found, True
            directory = descend(parent, f"/{name}", stack)
            found.append(directory)
            marks = os.listxattr(directory.fd)
            if self._view and _REDIRECT in marks:
                with contextlib.ExitStack() as way:
                    fd = os.dup(descend(self._view, path, way).fd)
                stack.callback(os.close, fd)
                return [Directory(fd, self._view.first_id)], True
            if OPAQUE.decode() in marks and os.getxattr(directory.fd, OPAQUE) == b"y":
                return found, True
        return found, False

    def _directory(
        self, parents: list[Directory], path: str, why: str | None, in_merged: bool
    ) -> tuple[Inode | None, bool]:
        """Return a directory's inode, or None if it is dropped, and whether it needs a whiteout.

        A dropped directory still keeps the deletions in it, and whatever `keep` names.
        """
        if path.count("/") > MAX_DEPTH:
            raise Refused(f"{path[:200]!r}... is over {MAX_DEPTH} directories deep")
        if self._tracker and not why and (skipped := self._tracker.skip_directory(path)):
            placeholder, entry_count = skipped
            self._count(entry_count)
            return placeholder, False
        earlier = len(self.dropped)
        with contextlib.ExitStack() as stack:
            directories, is_opaque = self._merge(parents, path, stack)
            with _naming(path):
                inode = directory_inode(directories[0])
            self._fill(inode, directories, path, why, in_merged and not is_opaque)
        if why and not inode.entries:
            self.dropped[earlier:] = [(path, why)]
            return None, in_merged and is_opaque and bool(self._mode_below(path))
        if is_opaque and in_merged:
            inode.xattrs = {**(inode.xattrs or {}), OPAQUE: b"y"}
        return inode, False

    def _file(
        self, directory: Directory, path: str, info: os.stat_result, why: str | None
    ) -> Inode | None:
        parent, _, name = path.rpartition("/")
        if why:
            self.dropped.append((path, why))
        if info.st_nlink == 1:
            return None if why else self._take(directory, path, info)
        with contextlib.ExitStack() as stack:
            if self._view:
                self._seen_outside_view.add((info.st_dev, info.st_ino))
                directory = descend(self._view, parent, stack)
                info = _stat(directory, name)
            key = (info.st_dev, info.st_ino)
            self._unseen_names[key] = self._unseen_names.get(key, info.st_nlink) - 1
            return None if why else self._take_once(directory, path, info)

    def _take(self, directory: Directory, path: str, info: os.stat_result) -> Inode:
        if self._tracker and (placeholder := self._tracker.skip_file(path, info)):
            return placeholder
        try:
            inode = self._spool.take(directory, path.rpartition("/")[2], info)
        except Refused:
            with _naming(path):
                raise
        if self._tracker:
            self._tracker.note_taken(inode, directory, path, info)
        return inode

    def _take_once(self, directory: Directory, path: str, info: os.stat_result) -> Inode:
        if (key := (info.st_dev, info.st_ino)) not in self._linked:
            self._linked[key] = self._take(directory, path, info)
        return self._linked[key]

    def files_with_unseen_names(self) -> list[Inode]:
        """Return the files of the tree that have hard links which the reading has not met."""
        return [inode for key, inode in self._linked.items() if self._unseen_names.get(key, 0) > 0]

    def _stays_hidden(self, holders: list[Directory], path: str, why: str | None) -> bool:
        """Return whether dropping a file would bring back a deleted file or a scrubbed secret."""
        mode = self._mode_below(path)
        name = path.rpartition("/")[2]
        return bool(mode) and (
            (self._rules is not None and self._rules.hides_original(path, why))
            or stat.S_ISDIR(mode)
            or any(is_whiteout(_stat(each, name)) for each in holders)
        )

    def _mode_below(self, path: str) -> int:
        """Return the mode that a path has in the layers below, or 0 if none has it."""
        parent, _, name = path.rpartition("/")
        for layer in self._below:
            with contextlib.ExitStack() as stack:
                fd = os.open(layer, DIRECTORY)
                stack.callback(os.close, fd)
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    return _stat(descend(Directory(fd, 0), parent, stack), name).st_mode
        return 0

    def add_other_names(self, root: Inode, index: str) -> None:
        """Add the other hard links of each changed file, so that all are in the new layer.

        Names in different layers would be different files.

        The overlay's `index` has each of the layers' linked files that has been changed. The view
        shows such a file with that entry's time of change.
        """
        assert self._view
        names = os.listdir(index) if os.path.exists(index) else []
        infos = (os.lstat(f"{index}/{name}") for name in names)
        times = {
            info.st_ctime_ns
            for info in infos
            if not is_whiteout(info) and (info.st_dev, info.st_ino) not in self._seen_outside_view
        }
        keys = {key for key, count in self._unseen_names.items() if count > 0}
        if not times and not keys:
            return
        for layer in self._below:
            for parent, names in _linked_names(layer).items():
                for directory, name, info in self._in_view(parent, names):
                    if info.st_ctime_ns in times or (info.st_dev, info.st_ino) in keys:
                        self._add_name(root, directory, f"{parent}/{name}", info)

    def _in_view(
        self, path: str, names: list[str]
    ) -> Iterator[tuple[Directory, str, os.stat_result]]:
        assert self._view
        with contextlib.ExitStack() as stack:
            try:
                directory = descend(self._view, path, stack)
            except (FileNotFoundError, NotADirectoryError):
                return
            for name in {*names}.intersection(os.listdir(directory.fd)):
                info = _stat(directory, name)
                kind = stat.S_IFMT(info.st_mode)
                if kind not in (stat.S_IFDIR, stat.S_IFSOCK):
                    yield directory, name, info

    def _add_name(self, root: Inode, directory: Directory, path: str, info: os.stat_result) -> None:
        assert self._view
        ways = [*ancestors_of(path), path]
        verdict = None
        for way in ways:
            verdict = self._rules.verdict(way, verdict) if self._rules else None
        if verdict or not all(map(self._is_wanted, ways)):
            return
        if self._tracker:
            self._tracker.note_name_from_the_image()
        inode = root
        for way in ways:
            assert inode.entries is not None
            if (name := os.fsencode(way.rpartition("/")[2])) not in inode.entries:
                self.entries += 1
                with contextlib.ExitStack() as stack:
                    inode.entries[name] = (
                        self._take_once(directory, path, info)
                        if way == path
                        else directory_inode(descend(self._view, way, stack))
                    )
            inode = inode.entries[name]


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise Refused(f"{path[:300]!r}: {error}") from None
