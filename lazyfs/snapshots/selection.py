"""Narrows a sandbox's changes to those that a grader is to see. All else is as the image has it."""

import contextlib
import functools
import os
import posixpath
import re
import stat
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from dsec.lazyfs.building.erofs import Inode
from dsec.lazyfs.building.tree import HAS_WHITEOUTS, OPAQUE
from dsec.lazyfs.layer_view import LayerView, ancestors_of, is_within
from dsec.lazyfs.snapshots.inodes import DIRECTORY, Directory, directory_inode
from dsec.lazyfs.snapshots.links import LinkTargets
from dsec.lazyfs.snapshots.residue import compile_patterns, with_real_paths
from dsec.lazyfs.snapshots.runner_hooks import RunnerHooks, compiled_modules
from libdsec.rooted_paths import resolve

_MAX_STEPS = 256
_PYTHON = re.compile(r".*/bin/(python|pypy)[\d.]*t?")

Finding = Literal["dropped_link", "kept_hook", "left_out_hook", "hook_to_restore"]
"""Why one of the agent's changes is reported. The client restores one of `starting_hooks`."""


class BadSelection(Exception):
    """The paths that a grader asks for cannot be used."""


class _TooLong(Exception):
    pass


@dataclass(frozen=True)
class GraderFiles:
    """Which of the agent's changes a grader is to have. All paths are absolute."""

    paths: Sequence[str]
    exclude: Sequence[str]
    reserved: Sequence[str]
    """The grader writes or reads these itself, so they must be within its reach."""
    workdir: str
    hidden: Sequence[str]
    """The agent's hidden paths, with those that are revealed to the grader."""
    protected: Sequence[str]
    kept_hooks: Sequence[str] | None = None
    """Patterns for the changed test hooks that the grader gets. With None, it gets them all."""
    starting_hooks: Mapping[str, bytes] = field(default_factory=dict)
    """What the client wrote into the sandbox before the agent began, by path."""


@dataclass
class _LinkWalk:
    """What was met while following a link."""

    end: str = ""
    steps: int = 0
    has_left: bool = False
    """Whether the walk has entered a directory outside the selected paths."""
    is_lost: bool = False
    """Whether it then met something that is not the image's, or came back into the paths."""
    is_forbidden: bool = False


class Selection:
    """Picks the changes that a grader gets from the tree of all the agent's changes."""

    def __init__(
        self,
        image: LayerView,
        read_agents_link: Callable[[str], str | None],
        agent: Directory,
        targets: LinkTargets,
        asked: GraderFiles,
    ) -> None:
        self._image = image
        self._read_agents_link = read_agents_link
        self._targets = targets
        self._paths = {*map(self._real, asked.paths)}
        if "" in self._paths:
            raise BadSelection("paths cannot hold /, which would bring all of the agent's changes")
        exclude = with_real_paths(asked.exclude, image.resolve)
        self._exclude = compile_patterns(exclude)
        self._reserved = {*map(image.resolve, asked.reserved)}
        self._above = {way for each in self._paths for way in ancestors_of(each)}
        fixed = (re.split("[*?]", each.rstrip("/"))[0] for each in exclude if each.startswith("/"))
        needed = (*self._reserved, *fixed, f"{image.resolve(asked.workdir)}/.")
        self._directories = {way for each in needed for way in ancestors_of(each)}
        self._holds_excluded = functools.cache(self._look_for_excluded)
        self._starting_hooks = {self._real(each): each for each in asked.starting_hooks}
        starting = {real: asked.starting_hooks[x] for real, x in self._starting_hooks.items()}
        self._hooks = RunnerHooks(image, starting, agent, self._paths, image.resolve(asked.workdir))
        self._kept_hooks = asked.kept_hooks
        self._left_out: set[str] = set()
        self.findings: dict[str, Finding] = {}

    def _real(self, path: str) -> str:
        """Resolve a path by the image's links, and never by the agent's.

        If its last name is a link to a file, the link itself is meant.
        """
        whole = self._image.resolve(path)
        found = self._image.find(whole) if whole else None
        if not whole or (found and stat.S_ISDIR(found.info.st_mode)):
            return whole
        parent, name = posixpath.split(posixpath.normpath(path))
        return f"{self._image.resolve(parent)}/{name}"

    def _is_excluded(self, path: str) -> bool:
        is_listed = path in self._reserved or path in self._left_out
        return is_listed or bool(self._exclude.fullmatch(path))

    def is_to_be_read(self, path: str) -> bool:
        """Tell whether `narrow` must see a path. It reports even a hook that is excluded."""
        return self._is_wanted(path) or (is_within(path, self._paths) and self._hooks.is_hook(path))

    def _is_wanted(self, path: str) -> bool:
        return (path in self._above or is_within(path, self._paths)) and not self._is_excluded(path)

    def _look_for_excluded(self, path: str) -> bool:
        inner = (f"{path}/{name}" for name in self._image.names_in(path))
        return any(self._is_excluded(each) or self._holds_excluded(each) for each in inner)

    def _follow(self, path: str, target: str) -> _LinkWalk:
        """Follow a link as the grader would."""
        way = _LinkWalk()

        def read_link(step: str) -> str | None:
            way.steps += 1
            if way.steps > _MAX_STEPS:
                raise _TooLong
            way.is_forbidden |= self._is_excluded(step) or self._targets.is_forbidden(step)
            if way.has_left or not self._is_wanted(step):
                link = self._image.read_link(step)
                way.has_left |= link is None
                way.is_lost |= is_within(step, self._paths) or not self._targets.may_pass(step)
                return link
            is_directory = (
                step in self._above or step in self._directories or self._holds_excluded(step)
            )
            return None if is_directory else self._read_agents_link(step)

        try:
            way.end = resolve(posixpath.join(posixpath.dirname(path), target), read_link)
        except _TooLong:
            way.is_forbidden = True
        return way

    def _keeps_link(self, path: str, link: Inode) -> bool:
        target = os.fsdecode(link.target or b"")
        if target == self._image.read_link(path):
            return True
        way = self._follow(path, target)
        if not way.is_forbidden and not way.is_lost:
            if is_within(way.end, self._paths):
                return True
            if self._targets.is_offered(way.end, link.uid, link.gid):
                return True
        # An honest virtual environment can also lead to a Python that the agent has installed.
        is_innocent = way.end.startswith("/usr/") or _PYTHON.fullmatch(way.end)
        if way.is_forbidden or not is_innocent:
            self.findings.setdefault(path, "dropped_link")
        return False

    def _image_directory(self, path: str) -> Inode:
        if not ((found := self._image.find(path)) and stat.S_ISDIR(found.info.st_mode)):
            return Inode(stat.S_IFDIR | 0o755, xattrs={}, entries={})
        with contextlib.ExitStack() as stack:
            fd = os.open(found.layers[0] + path, DIRECTORY)
            stack.callback(os.close, fd)
            return directory_inode(Directory(fd, 0))

    def _narrow(self, entry: Inode | None, path: str, is_gone: bool) -> Inode | None:
        """Return what the grader's layer holds at a path, or None if it holds nothing there.

        `is_gone` says that the agent has replaced a directory above, which the grader keeps.
        """
        if entry and entry.target and not self._keeps_link(path, entry):
            entry = None
            is_gone = True
        entries = entry and entry.entries
        hides = is_gone or bool(entry and (entries is None or OPAQUE in (entry.xattrs or {})))
        is_inside = is_within(path, self._paths)
        is_kept = not is_inside or (
            hides and (path in self._directories or self._holds_excluded(path))
        )
        if entries is None and not is_kept:
            return entry or (Inode(stat.S_IFCHR) if hides and self._image.find(path) else None)
        directory = (
            entry if entry and entries is not None and is_inside else self._image_directory(path)
        )
        directory.xattrs = {**(directory.xattrs or {})}
        directory.xattrs.pop(OPAQUE, None)
        if hides and not is_kept:
            directory.xattrs |= {OPAQUE: b"y"}
        self._fill(directory, entries or {}, path, hides and is_kept)
        return directory if directory.entries or directory is entry else None

    def _fill(
        self, directory: Inode, entries: dict[bytes, Inode], path: str, is_gone: bool
    ) -> None:
        directory.entries = {}
        for name in sorted(
            {*entries, *map(os.fsencode, self._image.names_in(path) if is_gone else ())}
        ):
            inner = f"{path}/{os.fsdecode(name)}"
            if self._is_wanted(inner) and (
                child := self._narrow(entries.get(name), inner, is_gone)
            ):
                directory.entries[name] = child
                if stat.S_ISCHR(child.mode):
                    directory.xattrs = {**(directory.xattrs or {}), HAS_WHITEOUTS: b""}

    def _leave_out_hooks(self, root: Inode) -> None:
        changed = self._hooks.changed(root)
        if self._kept_hooks is not None:
            kept = compile_patterns(with_real_paths(self._kept_hooks, self._image.resolve))
            self._left_out.update(each for each in changed if not kept.fullmatch(each))
            self._left_out.update(compiled_modules(root))
        # These come first, since a long list of findings is cut short.
        to_restore = self._left_out & self._starting_hooks.keys()
        for path in sorted(to_restore):
            self._directories.update(ancestors_of(path))
            self.findings[self._starting_hooks[path]] = "hook_to_restore"
        for path in changed:
            if path not in to_restore:
                is_left_out = any(map(self._is_excluded, (path, *ancestors_of(path))))
                self.findings[path] = "left_out_hook" if is_left_out else "kept_hook"

    def narrow(self, root: Inode) -> None:
        """Remove from the tree, in place, every change that the grader is not to see."""
        self._leave_out_hooks(root)
        self._fill(root, root.entries or {}, "", is_gone=False)
