"""COPY, ADD and WORKDIR, which put files into an image with no program run."""

import contextlib
import copy
import dataclasses
import lzma
import posixpath
import re
import tarfile
import tempfile
import urllib.parse
import zlib
from collections.abc import Awaitable, Callable
from typing import IO

from libdsec import rooted_paths
from libdsec.building import downloads, permissions, trees, words
from libdsec.building.context import Context
from libdsec.building.dockerfile import Heredoc, Instruction
from libdsec.building.ignore import Ignore
from libdsec.building.permissions import Owner
from libdsec.building.state import State
from libdsec.building.steps import Steps, key_of
from libdsec.building.trees import Entry, Tree
from libdsec.errors import InvalidArgument, Unsupported
from libdsec.protocol.replies import Place

FindImage = Callable[[str], Awaitable[str]]
"""Returns the image of a stage, which it builds first, or else the image of that name."""

_URL = re.compile(r"https?://")
_REPOSITORY = re.compile(r"git@|(git|ssh)://|https?://[^#?]*\.git([#?]|$)")
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_DAMAGE = (tarfile.TarError, EOFError, ValueError, zlib.error, lzma.LZMAError)


def _text(path: bytes) -> str:
    return path.decode(errors="surrogateescape")


def _missing_directories(place: Place, path: str, owner: Owner, mode: int = 0o755) -> list[Entry]:
    """Return entries for the directories down to `path` that an image lacks."""
    names = path.split("/")
    ends = range(place["existing"].count(b"/") + 2, len(names) + 1)
    return [trees.directory("/".join(names[:end]), owner, mode) for end in ends]


async def with_directory(steps: Steps, image: str, path: str, user: str) -> str:
    """Return an image that has this directory. If it has to be made, it belongs to `user`."""
    place = await steps.locate(image, path)
    if place["existing"] == place["path"]:
        if not place["is_directory"]:
            raise InvalidArgument(f"{path!r} is not a directory")
        return image

    async def make(name: str) -> str:
        owner = await permissions.owner_of(steps, image, user)
        entries = _missing_directories(place, _text(place["path"]), owner)
        trees.refuse_whiteouts(entries)
        return await steps.add_files(name, image, entries)

    return await steps.step(key_of("WORKDIR", image, path, user), make)


async def set_workdir(steps: Steps, state: State, instruction: Instruction) -> None:
    path = state.config["WorkingDir"] = state.whole_path(state.expand(instruction.text))
    state.image = await with_directory(steps, state.image, path, state.config.get("User") or "")


def _changed(entry: Entry, owner: Owner | None, chmod: str) -> Entry:
    info = copy.copy(entry.info)
    if owner:
        info.uid, info.gid = owner
    if chmod:
        info.mode = permissions.changed_mode(chmod, info.mode, is_directory=info.isdir())
    return dataclasses.replace(entry, info=info)


class Copy:
    """One COPY or ADD. `may_download` says whether the build has the whole network."""

    def __init__(
        self,
        steps: Steps,
        context: Context,
        state: State,
        instruction: Instruction,
        *,
        may_download: bool,
    ) -> None:
        self._steps = steps
        self._context = context
        self._state = state
        self._instruction = instruction
        self._may_download = may_download
        self._is_add = instruction.name == "ADD"
        self._flags = [(name, state.expand(value)) for name, value in instruction.flags]
        self._exclude = Ignore(value for name, value in self._flags if name == "exclude")
        self._held = contextlib.AsyncExitStack()
        self._archives: list[Tree] = []
        """The sources that are to be unpacked if they turn out to be archives."""
        text = instruction.text
        for heredoc in instruction.heredocs:
            text = text.replace(heredoc.marker, "", 1)
        found = state.words(text)
        if len(found) + len(instruction.heredocs) < 2 or not found:
            raise InvalidArgument(f"{instruction.name} needs a source and a destination")
        *self._sources, self._destination = found

    def _flag(self, name: str) -> str:
        return dict(self._flags).get(name, "")

    async def apply(self, find_image: FindImage) -> None:
        state, steps = self._state, self._steps
        async with self._held:
            documents = [*map(self._document, self._instruction.heredocs)]
            origin = await find_image(self._flag("from")) if self._flag("from") else None
            found = [] if origin else await self._from_the_caller()
            content = await steps.transport.blocking(lambda: trees.digest_of(found + documents))

            async def make(name: str) -> str:
                sources = await self._from_image(origin) if origin else found
                entries = await self._entries(sources + documents)
                return await steps.add_files(name, state.image, entries)

            asked = [self._instruction.name, self._flags, self._sources, self._destination]
            key = key_of(*asked, state.image, state.workdir, origin, content)
            state.image = await steps.step(key, make)

    def _document(self, heredoc: Heredoc) -> Tree:
        text = heredoc.content
        if not heredoc.is_quoted:
            text = words.expand_document(text, self._state.variables)
        return Tree(f"/{heredoc.name}", [trees.file("", text.encode(errors="surrogateescape"))])

    def _checked(self, source: str, found: list[Tree], where: str) -> list[Tree]:
        if "**" in source and self._flag("parents"):
            raise Unsupported("DSec cannot honour ** in a source")
        if not found and not rooted_paths.has_wildcard(source):
            raise InvalidArgument(f"{source!r} is not in {where}")
        return [*filter(None, map(self._without_excluded, found))]

    def _without_excluded(self, tree: Tree) -> Tree | None:
        """Apply `--exclude`, whose patterns start below a directory, and at a file's own name."""
        if not tree.is_directory:
            return None if self._exclude.leaves_out(posixpath.basename(tree.path)) else tree
        return Tree(tree.path, [x for x in tree.entries if not self._exclude.leaves_out(x.path)])

    async def _from_image(self, image: str) -> list[Tree]:
        found = []
        for source in self._sources:
            matches = await self._held.enter_async_context(self._steps.read(image, source))
            found += self._checked(source, matches, self._flag("from"))
        return found

    async def _from_the_caller(self) -> list[Tree]:
        def read(source: str) -> list[Tree]:
            is_remote = bool(_URL.match(source) or _REPOSITORY.match(source))
            if is_remote:
                matches = [self._download(source)]
            elif self._flag("checksum"):
                raise InvalidArgument("--checksum is only for a URL")
            else:
                where = "the context, or is left out by .dockerignore"
                matches = self._checked(source, self._context.trees(source), where)
            if self._is_add and self._state.is_on(
                self._instruction, "unpack", default=not is_remote
            ):
                self._archives += matches
            return matches

        return await self._steps.transport.blocking(
            lambda: [tree for source in self._sources for tree in read(source)]
        )

    def _download(self, url: str) -> Tree:
        if not self._is_add:
            raise InvalidArgument("COPY cannot fetch a URL; use ADD")
        if _REPOSITORY.match(url):
            raise Unsupported("DSec cannot ADD a Git repository; clone it with RUN")
        if not self._may_download:
            raise Unsupported("ADD cannot keep to the build's network rules; fetch with RUN")
        spool = self._held.enter_context(tempfile.TemporaryFile(prefix="dsec-build-"))  # noqa: SIM115
        digest, modified_at = downloads.download(url, spool)
        spool.flush()
        if self._flag("checksum") not in ("", f"sha256:{digest}"):
            raise InvalidArgument(f"the download's checksum is sha256:{digest}")
        info = trees.file("", b"", mode=0o600).info
        info.size = spool.tell()
        info.mtime = modified_at

        def open_again() -> IO[bytes]:
            stream = open(spool.fileno(), "rb", buffering=0, closefd=False)  # noqa: SIM115
            stream.seek(0)
            return stream

        name = posixpath.basename(urllib.parse.unquote(urllib.parse.urlsplit(url).path))
        if name in ("", ".", "..") or "\0" in name:
            name = "download"
        return Tree(f"/{name}", [Entry("", info, open_again)])

    def _unpacked(self, tree: Tree) -> Tree:
        """Return an archive's content as a directory, and anything else as it is."""
        top = tree.entries[0]
        if not any(tree is each for each in self._archives) or not top.info.isreg():
            return tree
        stream = top.open()
        assert stream is not None
        self._held.enter_context(stream)
        if stream.read(4) == _ZSTD_MAGIC:
            raise Unsupported(f"DSec cannot unpack {tree.path[1:]!r}, which is in zstd; use COPY")
        stream.seek(0)
        try:
            archive = tarfile.open(fileobj=stream, encoding="utf-8")  # noqa: SIM115
        except _DAMAGE:
            return tree
        self._held.enter_context(archive)
        try:
            entries = [*trees.entries_of(archive)]
            assert archive.fileobj is not None
            archive.fileobj.seek(archive.offset)  # Python takes a bad header for the end.
            if archive.fileobj.read(tarfile.BLOCKSIZE).strip(b"\0"):
                raise tarfile.ReadError("a header is damaged")
        except _DAMAGE as error:
            raise InvalidArgument(f"cannot unpack {tree.path[1:]!r}: {error}") from None
        if not entries:  # A file of zeros reads as an empty archive.
            return tree
        below = [each for each in entries if each.path]
        return Tree(tree.path, [trees.directory(""), *below], is_unpacked=True)

    def _kept_parents(self, tree: Tree) -> str:
        """Return the part of a source's path that `--parents` keeps. `/./` says where it starts."""
        for source in self._sources:
            if "/./" in source:
                start = rooted_paths.resolve(source.partition("/./")[0], lambda path: None)
                if tree.path.startswith(f"{start}/"):
                    return tree.path.removeprefix(start)
        return tree.path

    async def _entries(self, sources: list[Tree]) -> list[Entry]:
        """Return the sources' entries with the paths, owners and modes that they are to have."""
        state, steps = self._state, self._steps
        sources = await steps.transport.blocking(lambda: [*map(self._unpacked, sources)])
        chown = self._flag("chown")
        owner = await permissions.owner_of(steps, state.image, chown)
        place = await steps.locate(state.image, state.whole_path(self._destination))
        target = _text(place["path"])
        keeps_parents = state.is_on(self._instruction, "parents")
        is_directory = (
            place["is_directory"]
            or keeps_parents
            or posixpath.basename(self._destination) in ("", ".", "..")
            or not sources
            or sources[0].is_directory
        )
        if not is_directory and len(sources) > 1:
            raise InvalidArgument("with several sources, the destination must end with /")
        is_file = place["existing"] == place["path"] and not place["is_directory"]
        if sources and is_directory and is_file:
            raise InvalidArgument(f"{target!r} is not a directory")
        parent = target if is_directory else target.rpartition("/")[0]
        chmod = self._flag("chmod")
        mode = permissions.changed_mode(chmod, 0, is_directory=True) if chmod.isdigit() else 0o755
        entries = _missing_directories(place, parent, owner, mode) if sources else []
        for tree in sources:
            top = target
            if keeps_parents:
                top += self._kept_parents(tree)
                above = await steps.locate(state.image, top.rpartition("/")[0] or "/")
                entries += _missing_directories(above, _text(above["path"]), owner, mode)
            elif is_directory and not tree.is_directory:
                top += f"/{posixpath.basename(tree.path)}"
            for entry in tree.entries:
                if top + entry.path != target or not is_directory:
                    placed = dataclasses.replace(entry, path=top + entry.path)
                    given_mode = "" if tree.is_unpacked else chmod
                    entries.append(_changed(placed, owner if chown else None, given_mode))
        trees.refuse_whiteouts(entries)
        return entries
