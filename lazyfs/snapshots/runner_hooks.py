"""Finds the test hooks that an agent has changed.

A hook is a file that a test runner loads by itself, so it can make tests pass without a fix.
`docs/reward-integrity.md` lists the ones that are known here.
"""

import contextlib
import json
import os
import posixpath
import re
import stat
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping

from dsec.lazyfs.building.erofs import Inode
from dsec.lazyfs.building.tree import OPAQUE
from dsec.lazyfs.layer_view import LayerView, is_within
from dsec.lazyfs.snapshots.inodes import Directory, descend
from dsec.lazyfs.snapshots.residue import compile_patterns
from libdsec import hook_names

_MAX_COMPARED_BYTES_IN_ALL = 32 << 20
_MAX_DOTS_IN_A_LINE = 256
"""tomllib's time and memory grow with the square of the parts of a dotted key."""

_HOOKS = compile_patterns(hook_names.PATTERNS)
_ENTRY_POINTS = re.compile(r".*(?i:-info)/entry_points\.txt", re.DOTALL)
"""Python finds a package's metadata in a directory whose ending has any case."""
_DIRECTORIES_OF_HOOKS = compile_patterns(
    (".cargo", ".config", ".mvn", "META-INF", "META-INF/services")
)
"""A link to such a directory, or to a package's metadata, brings in hooks under other names."""
_AMONG_PACKAGES = compile_patterns(
    [f"*-packages/{each}" for each in (*hook_names.PYTHON_STARTUP, "*.pth")]
)
_INSTALLED = re.compile("/(node_modules|site-packages|dist-packages)/")
_RUNNER_MODULE = re.compile(r"(pytest|_pytest|pluggy|iniconfig|unittest)(\.pyc?|(\..*)?\.so)?")
_INI_HEADING = re.compile(r"\[[\w:. -]+\]\s*")
_PYTEST_HEADING = re.compile(r"\[\s*(tool:)?pytest(11)?\s*\]")
_STARTS_OF_WEIGHTS = (b"PK\x03\x04", b"\x80")  # A zip archive, and a pickle.
_RISKY_PTH_LINE = re.compile(rb"^[^/#\r\n]|-packages|node_modules", re.MULTILINE)
"""An import, or a path that may lead among installed packages, where few files count as hooks."""
_GO_STARTUP = re.compile(rb"\b(TestMain|init)\b")


def _holds_hooks(path: str) -> bool:
    is_metadata = path.lower().endswith(("dist-info", "egg-info"))
    return is_metadata or bool(_DIRECTORIES_OF_HOOKS.fullmatch(path))


def _pytest_sections(content: bytes) -> object:
    lines = []
    is_inside = False
    for line in content.decode(errors="replace").splitlines():
        if _PYTEST_HEADING.search(line):
            is_inside = True
        elif _INI_HEADING.fullmatch(line):
            is_inside = False
        if is_inside and line.strip():
            lines.append(line)
    return lines


def _pytest_tables(content: bytes) -> object:
    if any(line.count(b".") > _MAX_DOTS_IN_A_LINE for line in content.split(b"\n")):
        return content
    document = tomllib.loads(content.decode())
    plugins = document.get("project", {}).get("entry-points", {}).get("pytest11")
    return document.get("tool", {}).get("pytest"), plugins


def _node_test_settings(content: bytes) -> object:
    document = json.loads(content or b"{}")
    scripts = {name: each for name, each in document.get("scripts", {}).items() if "test" in name}
    return scripts, [document.get(name) for name in ("jest", "mocha", "ava", "tap", "babel")]


_PART_FOR_THE_RUNNER: dict[str, Callable[[bytes], object]] = {
    "entry_points.txt": _pytest_sections,
    "package.json": _node_test_settings,
    "pyproject.toml": _pytest_tables,
    "setup.cfg": _pytest_sections,
    "tox.ini": _pytest_sections,
}
"""These files have other uses too, so honest work changes their other parts."""


def _what_the_runner_reads(name: str, content: bytes | None) -> object:
    """Reduce a hook's content, which is None if there is no such file, to what matters in it."""
    if name.endswith("_test.go"):
        return content if content and _GO_STARTUP.search(content) else None
    if name.endswith(".pth"):  # An editable install may need just a path in it.
        return content if content and _RISKY_PTH_LINE.search(content) else None
    if name not in _PART_FOR_THE_RUNNER:
        return content
    try:
        return _PART_FOR_THE_RUNNER[name](content or b"")
    except (ValueError, AttributeError, RecursionError):
        return content


class RunnerHooks:
    """Compares the hooks under `paths` in an agent's sandbox with those that it began with."""

    def __init__(
        self,
        image: LayerView,
        starting: Mapping[str, bytes],
        agent: Directory,
        paths: Collection[str],
        workdir: str,
    ) -> None:
        """`starting` has the files that were written over the image before the agent began."""
        self._starting = starting
        self._bytes_left = _MAX_COMPARED_BYTES_IN_ALL
        self._image = image
        self._agent = agent
        self._paths = paths
        self._import_roots = {workdir, *paths}

    def is_hook(self, path: str) -> bool:
        """Tell whether a test runner may load what is at this path."""
        parent, name = posixpath.split(path)
        if _ENTRY_POINTS.fullmatch(path):
            return not _INSTALLED.search(path) or posixpath.dirname(parent).endswith("-packages")
        if _INSTALLED.search(path):  # Packages bring their own settings, which nobody loads.
            return bool(_AMONG_PACKAGES.fullmatch(path))
        if parent in self._import_roots and _RUNNER_MODULE.fullmatch(name):
            return not self._image.find(path)  # It would be imported in the runner's place.
        return bool(_HOOKS.fullmatch(path)) or (name.endswith(".pth") and self._is_text(path))

    def _is_text(self, path: str) -> bool:
        """Tell a file of Python's paths from PyTorch's weights, which have the same ending."""
        parent, name = posixpath.split(path)
        try:
            with contextlib.ExitStack() as stack:
                directory = descend(self._agent, parent.rstrip("/"), stack)
                return not _first_bytes(name, directory.fd).startswith(_STARTS_OF_WEIGHTS)
        except (FileNotFoundError, NotADirectoryError):
            return True

    def changed(self, changes: Inode) -> list[str]:
        """Return the hooks that the agent has added, changed or removed."""
        candidates = {*filter(self.is_hook, self._starting)}
        for path, entry in _walk(changes, ""):
            if self.is_hook(path) or (entry.target and _holds_hooks(path)):
                candidates.add(path)
            if entry.entries is None or OPAQUE in (entry.xattrs or {}):
                candidates.update(self._in_the_image(path))
        selected = (each for each in sorted(candidates) if is_within(each, self._paths))
        return [each for each in selected if self._agents(each) != self._original(each)]

    def _in_the_image(self, directory: str) -> Iterator[str]:
        for name in self._image.names_in(directory):
            path = f"{directory}/{name}"
            if self.is_hook(path):
                yield path
            if is_within(path, self._paths) or any(is_within(x, [path]) for x in self._paths):
                yield from self._in_the_image(path)

    def _agents(self, path: str) -> object:
        parent, name = posixpath.split(path)
        try:
            with contextlib.ExitStack() as stack:
                directory = descend(self._agent, parent.rstrip("/"), stack)
                return self._describe(name, directory.fd)
        except (FileNotFoundError, NotADirectoryError):
            return _what_the_runner_reads(name, None)

    def _original(self, path: str) -> object:
        if path not in self._starting and (found := self._image.find(path)):
            return self._describe(found.layers[0] + path, None)
        return _what_the_runner_reads(posixpath.basename(path), self._starting.get(path))

    def _describe(self, path: str, dir_fd: int | None) -> object:
        """Return a value that is equal for two hooks only if they have the same effect."""
        info = os.stat(path, dir_fd=dir_fd, follow_symlinks=False)
        if stat.S_ISLNK(info.st_mode):
            return "link", os.readlink(path, dir_fd=dir_fd)
        if not stat.S_ISREG(info.st_mode):
            return stat.S_IFMT(info.st_mode)
        if info.st_size > min(hook_names.MAX_COMPARED_BYTES, self._bytes_left):
            return object()
        self._bytes_left -= info.st_size
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=dir_fd), "rb") as file:
            return _what_the_runner_reads(posixpath.basename(path), file.read())


def _first_bytes(name: str, dir_fd: int) -> bytes:
    if not stat.S_ISREG(os.stat(name, dir_fd=dir_fd, follow_symlinks=False).st_mode):
        return b""
    with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=dir_fd), "rb") as file:
        return file.read(4)


def _walk(directory: Inode, path: str) -> Iterator[tuple[str, Inode]]:
    for name, entry in (directory.entries or {}).items():
        inner = f"{path}/{os.fsdecode(name)}"
        yield inner, entry
        yield from _walk(entry, inner)


def compiled_modules(changes: Inode) -> list[str]:
    """Return Python's cached bytecode among the changes. It can stand in for a hook or a test."""
    return [
        path
        for path, entry in _walk(changes, "")
        if posixpath.dirname(path).endswith("/__pycache__") and not stat.S_ISCHR(entry.mode)
    ]
