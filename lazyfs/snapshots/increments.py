"""Narrows the tree of all of a sandbox's changes to what differs from an earlier copy of them.

Stacked on that copy, the increment shows just what the whole tree would show without it.
"""

import dataclasses
import errno
import os
import pickle
import stat
from collections import Counter

from dsec.lazyfs.building.erofs import Inode, Layout, whole_blocks
from dsec.lazyfs.building.tree import HAS_WHITEOUTS, OPAQUE
from dsec.lazyfs.layer_view import LayerView
from dsec.lazyfs.snapshots.manifest import Entries, File, Folder, Manifest, key_of
from dsec.lazyfs.snapshots.tracking import Tracker


class NeedsWholeCopy(Exception):
    """No increment can turn the earlier copy into the new one, or none would be worth making."""


def _is_whiteout(inode: Inode) -> bool:
    return stat.S_ISCHR(inode.mode) and not inode.device


def _is_opaque(directory: Inode) -> bool:
    return OPAQUE in (directory.xattrs or {})


def _own_xattrs(directory: Inode) -> dict[bytes, bytes]:
    xattrs = directory.xattrs or {}
    return {name: xattrs[name] for name in xattrs if name not in (OPAQUE, HAS_WHITEOUTS)}


def _metadata(directory: Inode) -> tuple[int, ...]:
    return directory.mode, directory.uid, directory.gid, directory.mtime_ns


class Increment:
    """Compares a tree with the tracker's earlier copy. If there is none, all of the tree is new.

    `below` are the layers under that copy. Making this raises NeedsWholeCopy if it must.
    """

    def __init__(self, tree: Inode, tracker: Tracker, below: LayerView) -> None:
        self._tree = tree
        self._tracker = tracker
        self._below = below
        self.new_files = Counter[Inode]()
        """The files that are in the increment, each with the number of its names."""
        self.dead_files = Counter[File]()
        """The files of the earlier copy that the increment hides, likewise."""
        self.hides_only_content = True
        """Whether all that it hides is plain files, each by a newer file of the same name."""
        self._dead_folders: set[bytes] = set()
        self._kept_files: set[Inode] = set()
        if tracker.earlier:
            self.root = self._with_entries(tree, self._compare_entries(tree, "", is_covered=False))
        else:
            self.root = self._whole(tree)
        # Names in different layers would be different files.
        is_split = not self._kept_files.isdisjoint(self.new_files)
        if is_split or any(count < file.names for file, count in self.dead_files.items()):
            raise NeedsWholeCopy

    @property
    def is_empty(self) -> bool:
        """Whether the earlier copy shows all that the new one is to show."""
        return bool(self._tracker.earlier) and not self.root.entries

    def _whole(self, inode: Inode) -> Inode:
        if inode in self._tracker.placeholders:
            raise NeedsWholeCopy
        if inode.entries is not None:
            for child in inode.entries.values():
                self._whole(child)
        elif not _is_whiteout(inode):
            self.new_files[inode] += 1
        return inode

    def _mode_below(self, path: str) -> int:
        """Return the mode that a path has in the layers under the earlier copy, or else 0."""
        try:
            found = self._below.find(path)
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                raise NeedsWholeCopy from None
            raise
        return found.info.st_mode if found else 0

    def _note_dead(self, entry: File | Folder | None, *, is_replaced_by_a_file: bool) -> None:
        """Note an entry of the earlier copy that the increment hides, with all that is in it."""
        if isinstance(entry, File):
            self.dead_files[entry] += 1
            self.hides_only_content &= entry.is_plain and is_replaced_by_a_file
        elif entry:
            assert self._tracker.earlier
            self.hides_only_content = False
            self._dead_folders.add(entry.key)
            for inner in self._tracker.earlier.entries(entry.key).values():
                self._note_dead(inner, is_replaced_by_a_file=False)

    def _with_entries(self, directory: Inode, entries: dict[bytes, Inode]) -> Inode:
        xattrs = _own_xattrs(directory)
        if any(map(_is_whiteout, entries.values())):
            xattrs[HAS_WHITEOUTS] = b""
        return dataclasses.replace(directory, xattrs=xattrs, entries=entries)

    def _compare_entries(self, directory: Inode, path: str, is_covered: bool) -> dict[bytes, Inode]:
        """Return a directory's entries in the increment.

        `is_covered` says that nothing of the layers below shows in it, in either copy.
        """
        assert directory.entries is not None
        earlier = self._tracker.earlier_entries(path)
        entries = {}
        for name, inode in directory.entries.items():
            inner = f"{path}/{os.fsdecode(name)}"
            if name not in earlier:
                entries[name] = self._whole(inode)
            elif changed := self._compare(inode, earlier[name], inner, is_covered):
                entries[name] = changed
        for name in earlier.keys() - directory.entries.keys():
            if not is_covered and self._mode_below(f"{path}/{os.fsdecode(name)}"):
                raise NeedsWholeCopy  # A layer cannot uncover what the one below it hides.
            if earlier[name] is not None:
                self._note_dead(earlier[name], is_replaced_by_a_file=False)
                entries[name] = Inode(stat.S_IFCHR)
        return entries

    def _compare(
        self, inode: Inode, earlier: File | Folder | None, path: str, is_covered: bool
    ) -> Inode | None:
        """Return what the increment has at a path where both copies have something."""
        if stat.S_ISDIR(inode.mode):
            if inode in self._tracker.placeholders:
                return None
            return self._compare_directory(inode, earlier, path, is_covered)
        if _is_whiteout(inode) and earlier is None:
            return None
        signature = self._tracker.signatures.get(inode)
        if signature and isinstance(earlier, File) and earlier.signature == signature:
            self._kept_files.add(inode)
            return None
        self._note_dead(earlier, is_replaced_by_a_file=not _is_whiteout(inode))
        return self._whole(inode)

    def _compare_directory(
        self, directory: Inode, earlier: File | Folder | None, path: str, is_covered: bool
    ) -> Inode | None:
        is_opaque = _is_opaque(directory)
        was_opaque = earlier.is_opaque if isinstance(earlier, Folder) else True
        differs = (
            is_opaque != was_opaque and not is_covered and stat.S_ISDIR(self._mode_below(path))
        )
        if differs and was_opaque:
            raise NeedsWholeCopy
        if differs or not isinstance(earlier, Folder):
            self._note_dead(earlier, is_replaced_by_a_file=False)
            return self._whole(directory)
        entries = self._compare_entries(directory, path, is_covered or is_opaque or was_opaque)
        xattrs = _own_xattrs(directory)
        self.hides_only_content &= earlier.xattrs.items() <= xattrs.items()
        if entries or (_metadata(directory), xattrs) != (earlier.metadata, earlier.xattrs):
            return self._with_entries(directory, entries)
        return None

    def sizes(self) -> tuple[int, int]:
        """Return the bytes of the files that the new copy shows, and of those that it hides."""
        earlier = self._tracker.earlier
        added = sum(whole_blocks(inode.size) for inode in self.new_files)
        hidden = sum(file.size for file in self.dead_files)
        if earlier is None:
            return added, 0
        return earlier.live_bytes + added - hidden, earlier.dead_bytes + hidden

    def manifest(self, layout: Layout, filters: str, dropped: list[tuple[str, str]]) -> Manifest:
        """Return the new copy's manifest. `layout` is that of the increment's layer."""
        layer = self._tracker.earlier.layer_count if self._tracker.earlier else 0
        files = {
            inode: File(
                signature=self._tracker.signatures.get(inode),
                layer=layer,
                serial=serial,
                names=names,
                offset=layout.offset_of(inode),
                size=whole_blocks(inode.size),
                is_plain=stat.S_ISREG(inode.mode) and not inode.xattrs,
            )
            for serial, (inode, names) in enumerate(self.new_files.items())
        }
        layer_count = layer if self.is_empty else layer + 1
        earlier = self._tracker.earlier.folders if self._tracker.earlier else {}
        folders = {key: earlier[key] for key in earlier.keys() - self._dead_folders}
        self._add_folder(self._tree, "", files, folders)
        return Manifest(folders, layer_count, *self.sizes(), filters, dropped)

    def _add_folder(
        self, directory: Inode, path: str, files: dict[Inode, File], folders: dict[bytes, bytes]
    ) -> Folder:
        assert directory.entries is not None
        entries: Entries = {}
        stamp = self._tracker.stamp_of(path)
        count = len(directory.entries)
        for name, inode in directory.entries.items():
            entry: File | Folder | None
            if inode.entries is not None:
                entry = self._add_folder(inode, f"{path}/{os.fsdecode(name)}", files, folders)
            elif _is_whiteout(inode):
                entry = None
            else:
                entry = files.get(inode) or self._tracker.earlier_entries(path)[name]
            entries[name] = entry
            if isinstance(entry, Folder):
                count += entry.entry_count
                stamp = stamp if entry.stamp else None
            elif entry and not entry.signature:
                stamp = None
        folders[key := key_of(path)] = pickle.dumps(entries)
        return Folder(
            key=key,
            stamp=stamp,
            metadata=_metadata(directory),
            xattrs=_own_xattrs(directory),
            is_opaque=_is_opaque(directory),
            entry_count=count,
        )
