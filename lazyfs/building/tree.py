"""Applies OCI layers to a tree in memory, and gives its changes as overlayfs layers."""

import dataclasses
import posixpath
import stat

from dsec.lazyfs.building.entries import Entry
from dsec.lazyfs.building.erofs import Inode

MAX_DEPTH = 256
MAX_PATH_BYTES = 4000
_MAX_LINKS = 40

OPAQUE = b"trusted.overlay.opaque"
IMPLIED = b"trusted.overlay.dsec-implied"
"""Marks a folder that is only on the way to a layer's files. The overlay hides the mark."""
HAS_WHITEOUTS = b"trusted.overlay.origin"  # else a folder that is merged with none would list them

_WHITEOUT = b".wh."
_OPAQUE_WHITEOUT = b".wh..wh..opq"


class _Folder:
    def __init__(self, parent: "_Folder | None", name: bytes) -> None:
        self.inode = Inode(stat.S_IFDIR | 0o755)
        self.parent = parent
        self.name = name
        self.depth: int = parent.depth + 1 if parent else 0
        self.path_bytes: int = parent.path_bytes + 1 + len(name) if parent else 0
        self.children: dict[bytes, _Folder | Inode] = {}
        self.is_implied = True
        # The remaining fields describe what has happened since the last `take_changes`.
        self.is_opaque = False
        self.changed: set[bytes] = set()
        self.hidden: set[bytes] = set()
        """Names that the layers below have, and that are gone or replaced."""
        self.is_new = True


def _parts(name: bytes) -> list[bytes]:
    return [part for part in posixpath.normpath(b"/" + name.lstrip(b"/")).split(b"/") if part]


class Tree:
    """A file tree to which archives' entries are applied.

    Bad entries raise ValueError.

    With `at`, it is a standalone layer. Its entries are placed under that path, and the layers
    below it are unknown.
    """

    def __init__(self, at: bytes | None = None) -> None:
        self._is_lone = at is not None
        self._at = _parts(at or b"")
        self._root = _Folder(None, b"")
        self._links: dict[Inode, set[tuple[_Folder, bytes]]] = {}
        """All the names of each file that has had several."""
        self._moved: set[Inode] = set()
        self._in_this_layer: set[tuple[_Folder, bytes]] = set()
        self._walk(self._at, make=True)

    def has(self, name: bytes) -> bool:
        return name in self._root.children

    def begin_layer(self) -> None:
        self._in_this_layer.clear()

    def add(self, entry: Entry) -> None:
        inner = _parts(entry.name)
        if not inner:
            # As under Docker, the root is always 0755 and root's.
            if self._at and isinstance(entry.inode, Inode) and stat.S_ISDIR(entry.inode.mode):
                self._make_folders(self._at).inode = entry.inode
            return
        *parents, name = self._at + inner
        if name.startswith(_WHITEOUT):
            self._white_out(parents, name)
            return
        folder = self._make_folders(parents)
        if isinstance(entry.inode, bytes):
            self._link(folder, name, entry.inode)
        elif stat.S_ISDIR(entry.inode.mode):
            child = folder.children.get(name)
            child = child if isinstance(child, _Folder) else self._new_folder(folder, name)
            child.inode = entry.inode
            child.is_implied = False
        elif stat.S_ISCHR(entry.inode.mode) and not entry.inode.device:
            self._remove(folder, name)  # an overlay would take this device for a whiteout
            return
        else:
            self._put(folder, name, entry.inode)
        self._note(folder, name)
        while (folder, name) not in self._in_this_layer:
            self._in_this_layer.add((folder, name))
            if folder.parent:
                folder, name = folder.parent, folder.name

    def _walk(self, parts: list[bytes], *, make: bool) -> _Folder | None:
        """Return the folder at a path, following links, which cannot lead out of the tree.

        Missing folders are created with `make`, and otherwise the result is None.
        """
        folder = self._root
        left = parts[::-1]
        links = 0
        while left:
            name = left.pop()
            child = folder.children.get(name)
            if name == b"..":
                folder = folder.parent or folder
            elif isinstance(child, _Folder):
                folder = child
            elif child and child.target:
                if (links := links + 1) > _MAX_LINKS:
                    raise ValueError("its path has too many links")
                folder = self._root if child.target.startswith(b"/") else folder
                left += (part for part in child.target.split(b"/")[::-1] if part not in (b"", b"."))
            elif not make:
                return None
            elif child:
                raise ValueError(f"{name.decode(errors='replace')!r} is not a folder")
            else:
                folder = self._new_folder(folder, name)
        return folder

    def _make_folders(self, parts: list[bytes]) -> _Folder:
        folder = self._walk(parts, make=True)
        assert folder is not None
        return folder

    def _new_folder(self, parent: _Folder, name: bytes) -> _Folder:
        folder = _Folder(parent, name)
        self._put(parent, name, folder)
        return folder

    def _put(self, folder: _Folder, name: bytes, child: _Folder | Inode) -> None:
        if len(name) > 255:
            raise ValueError("a name is too long")
        if folder.depth >= MAX_DEPTH or folder.path_bytes + 1 + len(name) > MAX_PATH_BYTES:
            raise ValueError(f"its path is over {MAX_DEPTH} folders deep or {MAX_PATH_BYTES} bytes")
        self._remove(folder, name)
        folder.children[name] = child
        self._note(folder, name)

    def _note(self, folder: _Folder, name: bytes) -> None:
        """Mark an entry as changed, and so every folder above it."""
        while name not in folder.changed:
            folder.changed.add(name)
            if folder.parent:
                folder, name = folder.parent, folder.name

    def _link(self, folder: _Folder, name: bytes, to: bytes) -> None:
        *parents, other = self._at + _parts(to) or [b""]
        home = self._walk(parents, make=False)
        inode = home.children.get(other) if home else None
        if (home, other) == (folder, name) and inode:
            return
        self._remove(folder, name)
        if not home or not isinstance(inode := home.children.get(other), Inode):
            raise ValueError(f"it is a hard link to the missing {to.decode(errors='replace')!r}")
        self._put(folder, name, inode)
        self._note_links(inode)
        self._links.setdefault(inode, {(home, other)}).add((folder, name))
        self._note(home, other)

    def _note_links(self, inode: Inode) -> None:
        """Mark all of a file's hard links as changed, so that they go into the same layer.

        Names in different layers would be different files.
        """
        if inode not in self._moved:
            self._moved.add(inode)
            for place in self._links.get(inode, ()):
                self._note(*place)

    def _remove(self, folder: _Folder, name: bytes) -> None:
        child = folder.children.get(name)
        if child is None:
            return
        if isinstance(child, _Folder):
            for inner in [*child.children]:
                self._remove(child, inner)
        elif child in self._links:
            self._links[child].remove((folder, name))
            self._note_links(child)
        del folder.children[name]
        self._in_this_layer.discard((folder, name))
        if not folder.is_new:
            folder.hidden.add(name)
        self._note(folder, name)

    def _white_out(self, parents: list[bytes], marker: bytes) -> None:
        name = marker.removeprefix(_WHITEOUT)
        if name in (b"", b".", b".."):
            raise ValueError("the whiteout names no file")
        if len(name) > 255:
            raise ValueError("a name is too long")
        if (folder := self._walk(parents, make=self._is_lone)) is None:
            return
        if marker != _OPAQUE_WHITEOUT:
            self._remove_lower(folder, name)
            if self._is_lone:
                folder.hidden.add(name)
                self._note(folder, name)
        elif not self._is_lone:
            for name in [*folder.children]:
                self._remove_lower(folder, name)
        elif folder is self._root:
            raise ValueError("a layer cannot hide the whole root; import it as an image")
        else:
            folder.is_opaque = True

    def _remove_lower(self, folder: _Folder, name: bytes) -> None:
        """Apply a whiteout, which hides only what the layers below have put there."""
        child = folder.children.get(name)
        if (folder, name) not in self._in_this_layer:
            self._remove(folder, name)
        elif isinstance(child, _Folder):
            for inner in [*child.children]:
                self._remove_lower(child, inner)

    def take_changes(self) -> Inode:
        """Return the root of a layer that holds the changes since the last call."""
        self._moved.clear()
        return self._take(self._root, replaces=False)

    def _take(self, folder: _Folder, *, replaces: bool) -> Inode:
        entries: dict[bytes, Inode] = {}
        marks = {}
        for name in folder.changed:
            child = folder.children.get(name)
            if isinstance(child, _Folder):
                entries[name] = self._take(child, replaces=name in folder.hidden)
            elif child:
                entries[name] = child
            elif name in folder.hidden:
                entries[name] = Inode(stat.S_IFCHR)
                marks[HAS_WHITEOUTS] = b""
        if replaces or folder.is_opaque:
            marks[OPAQUE] = b"y"
        if self._is_lone and folder.is_implied:
            marks[IMPLIED] = b""
        folder.changed = set()
        folder.hidden = set()
        folder.is_new = False
        xattrs = {**(folder.inode.xattrs or {}), **marks}
        return dataclasses.replace(folder.inode, xattrs=xattrs, entries=entries)
