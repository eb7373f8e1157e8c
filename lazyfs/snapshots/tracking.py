"""Spares a reading of a sandbox's changes the files and directories that an earlier copy has."""

import os
import stat
from collections.abc import Iterable

from dsec.lazyfs.building.erofs import Inode
from dsec.lazyfs.layer_view import ancestors_of
from dsec.lazyfs.snapshots.inodes import Directory
from dsec.lazyfs.snapshots.manifest import Entries, File, Folder, Manifest, Signature, key_of
from dsec.lazyfs.snapshots.stamps import OpenFiles, Stamps


class NeedsAllNames(Exception):
    """A hard link may be in a directory that was skipped, so all have to be read after all."""


def _signature(info: os.stat_result) -> Signature:
    return info.st_dev, info.st_ino, info.st_ctime_ns


class Tracker:
    """Follows one reading of the changes, for the increment and the manifest that it will give.

    What it skips is in the tree as a placeholder, which has no content and no entries.
    """

    def __init__(
        self,
        earlier: Manifest | None,
        open_files: OpenFiles,
        stamps: Stamps | None,
        *,
        may_skip_directories: bool,
    ) -> None:
        self.earlier = earlier
        self.signatures: dict[Inode, Signature | None] = {}
        self.placeholders: set[Inode] = set()
        self.skipped_directories: set[bytes] = set()
        self._open_files = open_files
        self._stamps = None if open_files.times_in_index else stamps
        self._may_skip_directories = may_skip_directories
        self._unstable: set[str] = set()
        self._earlier_entries: dict[bytes, Entries] = {}

    def earlier_entries(self, path: str) -> Entries:
        """Return what the earlier copy has in a directory."""
        key = key_of(path)
        if self.earlier is None or key not in self.earlier.folders:
            return {}
        if key not in self._earlier_entries:
            self._earlier_entries[key] = self.earlier.entries(key)
        return self._earlier_entries[key]

    def _earlier_entry(self, path: str) -> File | Folder | None:
        parent, _, name = path.rpartition("/")
        return self.earlier_entries(parent).get(os.fsencode(name)) if self.earlier else None

    def stamp_of(self, path: str) -> bytes | None:
        return self._stamps.of(path) if self._stamps and path not in self._unstable else None

    def note_unstable(self, paths: Iterable[str]) -> None:
        """Have the next reading look at these paths, whatever their directories' stamps are."""
        for path in paths:
            self._unstable.update(ancestors_of(path))

    def note_name_from_the_image(self) -> None:
        """Note that the tree gets a hard link that is not in the upper directory."""
        if self.skipped_directories:
            raise NeedsAllNames
        self._stamps = None

    def skip_directory(self, path: str) -> tuple[Inode, int] | None:
        """If nothing in a directory has changed, return its placeholder and its entry count."""
        earlier = self._earlier_entry(path)
        if not (self._may_skip_directories and isinstance(earlier, Folder) and earlier.stamp):
            return None
        if earlier.stamp != self.stamp_of(path):
            return None
        self.skipped_directories.add(earlier.key)
        self.placeholders.add(placeholder := Inode(stat.S_IFDIR))
        return placeholder, earlier.entry_count

    def skip_file(self, path: str, info: os.stat_result) -> Inode | None:
        """If a regular file has not changed, return its placeholder."""
        earlier = self._earlier_entry(path)
        if not (stat.S_ISREG(info.st_mode) and isinstance(earlier, File)):
            return None
        if earlier.signature != _signature(info):
            return None
        self.placeholders.add(placeholder := Inode(info.st_mode))
        self.signatures[placeholder] = earlier.signature
        return placeholder

    def note_taken(
        self, inode: Inode, directory: Directory, path: str, info: os.stat_result
    ) -> None:
        is_open = stat.S_ISREG(info.st_mode) and self._open_files.has(directory, path, info)
        self.signatures[inode] = None if is_open else _signature(info)

    def dropped_in_skipped_directories(self) -> list[tuple[str, str]]:
        if self.earlier is None:
            return []
        return [
            (path, why)
            for path, why in self.earlier.dropped
            if not self.skipped_directories.isdisjoint(map(key_of, ancestors_of(path)))
        ]
