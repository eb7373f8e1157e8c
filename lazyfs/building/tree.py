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
"""Marks a directory that is only on the way to a layer's files. The overlay hides the mark."""
HAS_WHITEOUTS = (
    b"trusted.overlay.origin"  # else a directory that is merged with none would list them
)

_WHITEOUT = b".wh."
_OPAQUE_WHITEOUT = b".wh..wh..opq"


class _Directory:
    def __init__(self, parent: "_Directory | None", name: bytes) -> None:
        self.inode = Inode(stat.S_IFDIR | 0o755)
        self.parent = parent
        self.name = name
        self.depth: int = parent.depth + 1 if parent else 0
        self.path_bytes: int = parent.path_bytes + 1 + len(name) if parent else 0
        self.children: dict[bytes, _Directory | Inode] = {}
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
    below it are unknown. With `keeps_kinds`, a directory and a file cannot replace each other.
    """

    def __init__(self, at: bytes | None = None, *, keeps_kinds: bool = False) -> None:
        self._keeps_kinds = keeps_kinds
        self._is_lone = at is not None
        self._at = _parts(at or b"")
        self._root = _Directory(None, b"")
        self._links: dict[Inode, set[tuple[_Directory, bytes]]] = {}
        """All the names of each file that has had several."""
        self._moved: set[Inode] = set()
        self._in_this_layer: set[tuple[_Directory, bytes]] = set()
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
                self._make_directories(self._at).inode = entry.inode
            return
        *parents, name = self._at + inner
        if name.startswith(_WHITEOUT):
            self._white_out(parents, name)
            return
        directory = self._make_directories(parents)
        if self._keeps_kinds and self._is_link_to_merge_into(entry, directory, [*parents, name]):
            return
        if isinstance(entry.inode, bytes):
            self._link(directory, name, entry.inode)
        elif stat.S_ISDIR(entry.inode.mode):
            child = directory.children.get(name)
            child = child if isinstance(child, _Directory) else self._new_directory(directory, name)
            child.inode = entry.inode
            child.is_implied = False
        elif stat.S_ISCHR(entry.inode.mode) and not entry.inode.device:
            self._remove(directory, name)  # an overlay would take this device for a whiteout
            return
        else:
            self._put(directory, name, entry.inode)
        self._note(directory, name)
        while (directory, name) not in self._in_this_layer:
            self._in_this_layer.add((directory, name))
            if directory.parent:
                directory, name = directory.parent, directory.name

    def _is_link_to_merge_into(self, entry: Entry, parent: _Directory, path: list[bytes]) -> bool:
        """Say whether an entry is a directory that meets a link to one. Refuse any other clash."""
        existing = parent.children.get(path[-1])
        is_directory = isinstance(entry.inode, Inode) and stat.S_ISDIR(entry.inode.mode)
        if existing is None or is_directory == isinstance(existing, _Directory):
            return False
        if not is_directory:
            raise ValueError("it would replace a directory")
        if self._walk(path, make=False) is None:
            raise ValueError("it is a directory, and would replace a file")
        return True

    def _walk(self, parts: list[bytes], *, make: bool) -> _Directory | None:
        """Return the directory at a path, following links, which cannot lead out of the tree.

        Missing directories are created with `make`, and otherwise the result is None.
        """
        directory = self._root
        left = parts[::-1]
        links = 0
        while left:
            name = left.pop()
            child = directory.children.get(name)
            if name == b"..":
                directory = directory.parent or directory
            elif isinstance(child, _Directory):
                directory = child
            elif child and child.target:
                if (links := links + 1) > _MAX_LINKS:
                    raise ValueError("its path has too many links")
                directory = self._root if child.target.startswith(b"/") else directory
                left += (part for part in child.target.split(b"/")[::-1] if part not in (b"", b"."))
            elif not make:
                return None
            elif child:
                raise ValueError(f"{name.decode(errors='replace')!r} is not a directory")
            else:
                directory = self._new_directory(directory, name)
        return directory

    def _make_directories(self, parts: list[bytes]) -> _Directory:
        directory = self._walk(parts, make=True)
        assert directory is not None
        return directory

    def _new_directory(self, parent: _Directory, name: bytes) -> _Directory:
        directory = _Directory(parent, name)
        self._put(parent, name, directory)
        return directory

    def _put(self, directory: _Directory, name: bytes, child: _Directory | Inode) -> None:
        if len(name) > 255:
            raise ValueError("a name is too long")
        if directory.depth >= MAX_DEPTH or directory.path_bytes + 1 + len(name) > MAX_PATH_BYTES:
            raise ValueError(
                f"its path is over {MAX_DEPTH} directories deep or {MAX_PATH_BYTES} bytes"
            )
        self._remove(directory, name)
        directory.children[name] = child
        self._note(directory, name)

    def _note(self, directory: _Directory, name: bytes) -> None:
        """Mark an entry as changed, and so every directory above it."""
        while name not in directory.changed:
            directory.changed.add(name)
            if directory.parent:
                directory, name = directory.parent, directory.name

    def _link(self, directory: _Directory, name: bytes, to: bytes) -> None:
        *parents, other = self._at + _parts(to) or [b""]
        home = self._walk(parents, make=False)
        inode = home.children.get(other) if home else None
        if (home, other) == (directory, name) and inode:
            return
        self._remove(directory, name)
        if not home or not isinstance(inode := home.children.get(other), Inode):
            raise ValueError(f"it is a hard link to the missing {to.decode(errors='replace')!r}")
        self._put(directory, name, inode)
        self._note_links(inode)
        self._links.setdefault(inode, {(home, other)}).add((directory, name))
        self._note(home, other)

    def _note_links(self, inode: Inode) -> None:
        """Mark all of a file's hard links as changed, so that they go into the same layer.

        Names in different layers would be different files.
        """
        if inode not in self._moved:
            self._moved.add(inode)
            for place in self._links.get(inode, ()):
                self._note(*place)

    def _remove(self, directory: _Directory, name: bytes) -> None:
        child = directory.children.get(name)
        if child is None:
            return
        if isinstance(child, _Directory):
            for inner in [*child.children]:
                self._remove(child, inner)
        elif child in self._links:
            self._links[child].remove((directory, name))
            self._note_links(child)
        del directory.children[name]
        self._in_this_layer.discard((directory, name))
        if not directory.is_new:
            directory.hidden.add(name)
        self._note(directory, name)

    def _white_out(self, parents: list[bytes], marker: bytes) -> None:
        name = marker.removeprefix(_WHITEOUT)
        if name in (b"", b".", b".."):
            raise ValueError("the whiteout names no file")
        if len(name) > 255:
            raise ValueError("a name is too long")
        if (directory := self._walk(parents, make=self._is_lone)) is None:
            return
        if marker != _OPAQUE_WHITEOUT:
            self._remove_lower(directory, name)
            if self._is_lone:
                directory.hidden.add(name)
                self._note(directory, name)
        elif not self._is_lone:
            for name in [*directory.children]:
                self._remove_lower(directory, name)
        elif directory is self._root:
            raise ValueError("a layer cannot hide the whole root; import it as an image")
        else:
            directory.is_opaque = True

    def _remove_lower(self, directory: _Directory, name: bytes) -> None:
        """Apply a whiteout, which hides only what the layers below have put there."""
        child = directory.children.get(name)
        if (directory, name) not in self._in_this_layer:
            self._remove(directory, name)
        elif isinstance(child, _Directory):
            for inner in [*child.children]:
                self._remove_lower(child, inner)

    def restore(self, layer: Inode) -> None:
        """Apply a layer that `take_changes` once gave, so that it would now give the same again."""
        self._restore(self._root, layer, {})

    def _restore(
        self,
        directory: _Directory,
        stored: Inode,
        first_names: dict[Inode, tuple[_Directory, bytes]],
    ) -> None:
        for name, inode in (stored.entries or {}).items():
            xattrs = inode.xattrs or {}
            is_whiteout = stat.S_ISCHR(inode.mode) and not inode.device
            if is_whiteout or OPAQUE in xattrs:
                self._remove(directory, name)
                directory.hidden.add(name)
            if inode.entries is not None:
                child = directory.children.get(name)
                if not isinstance(child, _Directory):
                    child = self._new_directory(directory, name)
                own = {key: xattrs[key] for key in xattrs if key not in (OPAQUE, HAS_WHITEOUTS)}
                child.inode = dataclasses.replace(inode, xattrs=own, entries=None)
                self._restore(child, inode, first_names)
            elif not is_whiteout:
                self._put(directory, name, inode)
                first = first_names.setdefault(inode, (directory, name))
                if first != (directory, name):
                    self._links.setdefault(inode, {first}).add((directory, name))
            self._note(directory, name)

    def take_changes(self) -> Inode:
        """Return the root of a layer that holds the changes since the last call."""
        self._moved.clear()
        return self._take(self._root, replaces=False)

    def _take(self, directory: _Directory, *, replaces: bool) -> Inode:
        entries: dict[bytes, Inode] = {}
        marks = {}
        for name in directory.changed:
            child = directory.children.get(name)
            if isinstance(child, _Directory):
                entries[name] = self._take(child, replaces=name in directory.hidden)
            elif child:
                entries[name] = child
            elif name in directory.hidden:
                entries[name] = Inode(stat.S_IFCHR)
                marks[HAS_WHITEOUTS] = b""
        if replaces or directory.is_opaque:
            marks[OPAQUE] = b"y"
        if self._is_lone and directory.is_implied:
            marks[IMPLIED] = b""
        directory.changed = set()
        directory.hidden = set()
        directory.is_new = False
        xattrs = {**(directory.inode.xattrs or {}), **marks}
        return dataclasses.replace(directory.inode, xattrs=xattrs, entries=entries)
