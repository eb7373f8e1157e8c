"""Reads a build's context. No path, link or pattern leads out of it, or to an ignored file."""

import contextlib
import functools
import io
import os
import stat
import tarfile
from collections.abc import Iterator
from pathlib import Path

from libdsec import rooted_paths
from libdsec._directory_tar import describe
from libdsec.building import dockerfile
from libdsec.building.ignore import Ignore
from libdsec.building.trees import MAX_ENTRIES, Entry, Tree
from libdsec.errors import InvalidArgument, NotFound

_MAX_DEPTH = 256


def _version(facts: os.stat_result) -> tuple[int, int, int]:
    return facts.st_ino, facts.st_size, facts.st_ctime_ns


class _UnchangedFile(io.FileIO):
    """A file that must stay as it was listed. It is read once for its step's key, and once more."""

    def __init__(self, path: str, listed: os.stat_result) -> None:
        super().__init__(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW))
        self._path = path
        self._listed = listed

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        if _version(os.fstat(self.fileno())) != _version(self._listed):
            raise InvalidArgument(f"{self._path!r} changed while it was being read")
        return data


def _read_text(file: Path, context: Path) -> str:
    """Read the Dockerfile or its ignore file, unless that is a link to some other place."""
    real = file.resolve()
    if not any(real.is_relative_to(each.resolve()) for each in (context, file.parent)):
        raise InvalidArgument(f"{str(file)!r} is a link that leads out of the context")
    with real.open("rb") as stream:
        data = stream.read(dockerfile.MAX_BYTES + 1)
    if len(data) > dockerfile.MAX_BYTES:
        raise InvalidArgument(f"{str(file)!r} is over {dockerfile.MAX_BYTES} bytes")
    return data.decode("utf-8-sig", "surrogateescape")


def open_context(directory: Path, given_file: Path | None) -> tuple["Context", Path, str]:
    """Return a build's context, and the path and the text of its Dockerfile. This blocks."""
    if not directory.is_dir():
        raise NotFound(f"{str(directory)!r} is not a directory")
    usual = [directory / name for name in ("Dockerfile", "Containerfile")]
    candidates = [given_file] if given_file else usual
    file = next(filter(Path.is_file, candidates), None)
    if file is None:
        raise NotFound(f"there is no file {str(candidates[0])!r} to build from")
    own = file.with_name(f"{file.name}.dockerignore")
    ignore_files = (own, directory / ".containerignore", directory / ".dockerignore")
    ignore_file = next(filter(Path.is_file, ignore_files), None)
    ignore = Ignore(_read_text(ignore_file, directory).splitlines() if ignore_file else ())
    return Context(directory, ignore), file.absolute(), _read_text(file, directory)


class Context:
    """The directory that COPY and ADD read from. Its methods block."""

    def __init__(self, directory: Path, ignore: Ignore) -> None:
        self._top = os.path.realpath(directory).rstrip("/")
        self._ignore = ignore

    def _read_link(self, path: str) -> str | None:
        with contextlib.suppress(OSError):
            if not self._ignore.leaves_out(path):
                return os.readlink(self._top + path)
        return None

    def _resolve(self, path: str) -> str | None:
        """Return the real path behind another, or None if nothing can be reached there."""
        real = rooted_paths.resolve(path, self._read_link)
        whole = self._top + real or "/"
        # A link is left in the path if it is ignored, or is one of a loop.
        return real if os.path.exists(whole) and os.path.realpath(whole) == whole else None

    def _names_in(self, path: str) -> list[str]:
        real = self._resolve(path)
        if real is None or not os.path.isdir(f"{self._top}{real}/"):
            return []
        return os.listdir(f"{self._top}{real}/")

    def _walk(self, real: str, path: str) -> Iterator[Entry]:
        """Yield the entries at and below `real`, which has the path `path` in its tree."""
        whole = self._top + real or "/"
        facts = os.lstat(whole)
        is_left_out = self._ignore.leaves_out(real)
        is_directory = stat.S_ISDIR(facts.st_mode)
        if is_left_out and not (is_directory and self._ignore.may_keep_below(real)):
            return
        info: tarfile.TarInfo | None = describe(whole, facts)
        if info is None:
            return
        if not is_directory:
            identity = (facts.st_dev, facts.st_ino) if facts.st_nlink > 1 else None
            yield Entry(path, info, functools.partial(_UnchangedFile, whole, facts), identity)
            return
        if path.count("/") >= _MAX_DEPTH:
            raise InvalidArgument(f"{whole[:200]!r}... is over {_MAX_DEPTH} directories deep")
        if not is_left_out:
            yield Entry(path, info)
        for name in sorted(os.listdir(whole)):
            for entry in self._walk(f"{real}/{name}", f"{path}/{name}"):
                if is_left_out:  # An exception has kept something in it.
                    is_left_out = False
                    yield Entry(path, info)
                yield entry

    def trees(self, pattern: str) -> list[Tree]:
        """Return what a source matches. A link that it names is followed, within the context."""
        found = []
        count = 0
        for path in rooted_paths.expand(pattern, self._names_in):
            if (real := self._resolve(path)) is None:
                continue
            entries = []
            for entry in self._walk(real, ""):
                entries.append(entry)
                if (count := count + 1) > MAX_ENTRIES:
                    raise InvalidArgument(f"one step can copy {MAX_ENTRIES} files")
            if entries:
                found.append(Tree(path, entries))
        return found
