"""The file calls of a sandbox."""

import contextlib
import dataclasses
import os
import posixpath
from typing import Any

from libdsec import tree_entries, wire
from libdsec._commands import Text
from libdsec._inputs import Content, local_path, to_bytes, to_content
from libdsec._pack import pack
from libdsec._requester import Requester, attach_input
from libdsec._unpack import Unpacker
from libdsec.errors import InvalidArgument
from libdsec.protocol import operations
from libdsec.results import FileInfo, Transfer

User = str | int | None

DEFAULT_DOWNLOAD_BYTES = 16 << 30
DEFAULT_ENTRIES = 1_000_000


def _or(limit: int | None, default: int) -> int:
    return default if limit is None else limit


def _local(path: Text) -> bytes:
    if not (encoded := os.fsencode(local_path("local", path))):
        raise InvalidArgument("local is empty; write . for the current directory")
    return encoded


class FileCalls:
    """The methods of `Sandbox` that work on its files. They raise the usual OSError subclasses.

    Paths are relative to the workdir, and a leading `~` is the home of the call's user.
    """

    id: str
    _requester: Requester

    def _where(self, path: Text, user: User, **more: object) -> dict[str, Any]:
        return {"id": self.id, "path": to_bytes("path", path), "user": user, **more}

    async def read_file(
        self, path: Text, *, user: User = None, max_bytes: int | None = None
    ) -> bytes:
        """Return a plain file's content. One over `max_bytes`, 1 GiB by default, raises OSError."""
        arguments = self._where(path, user, max_bytes=max_bytes)
        return await self._requester.output(operations.READ_FILE, arguments)

    async def write_file(
        self, path: Text, data: Content, *, user: User = None, mode: int | None = None
    ) -> None:
        """Replace a file's content, and make its parent directories if they are missing."""
        arguments = self._where(path, user, mode=mode)
        source = attach_input(arguments, to_content("data", data))
        await self._requester.call(operations.WRITE_FILE, arguments, source=source)

    async def stat(
        self, path: Text, *, user: User = None, follow_symlinks: bool = True
    ) -> FileInfo:
        arguments = self._where(path, user, follow_symlinks=follow_symlinks)
        infos = tree_entries.decode_listing(
            await self._requester.output(operations.STAT, arguments)
        )
        if len(infos) != 1:
            raise tree_entries.malformed(f"{len(infos)} entries for one file")
        name = posixpath.basename(arguments["path"].rstrip(b"/"))
        return dataclasses.replace(infos[0], name=name.decode(errors="surrogateescape"))

    async def list_dir(
        self, path: Text = ".", *, user: User = None, max_entries: int | None = None
    ) -> list[FileInfo]:
        """Return a directory's entries, sorted by name. Links are described, and not followed."""
        arguments = self._where(path, user, max_entries=_or(max_entries, DEFAULT_ENTRIES))
        infos = tree_entries.decode_listing(
            await self._requester.output(operations.LIST_DIR, arguments)
        )
        return sorted(infos, key=lambda info: info.name)

    async def remove(
        self, path: Text, *, user: User = None, recursive: bool = False, missing_ok: bool = False
    ) -> None:
        """Remove a file, a link or an empty directory, or with `recursive` a whole tree."""
        arguments = self._where(path, user, recursive=recursive)
        try:
            await self._requester.call(operations.REMOVE, arguments)
        except FileNotFoundError:
            if not missing_ok:
                raise

    async def upload(
        self, local: Text, remote: Text, *, user: User = None, follow_symlinks: bool = True
    ) -> Transfer:
        """Copy a file or a tree, so that `remote` is the copy. A directory that exists is added to.

        `follow_symlinks` is about `local` itself. Links within a tree stay links.
        """
        transfer = Transfer()
        pieces = pack(_local(local), follow_symlinks, transfer)

        async def source() -> bytes:
            return await self._requester.transport.blocking(lambda: next(pieces, b""))

        try:
            first = await source()  # so that a bad `local` is refused before anything is sent
            arguments = self._where(remote, user, input=first, more_input=True)
            await self._requester.call(operations.UPLOAD, arguments, source=source)
        finally:
            with contextlib.suppress(ValueError):  # a cancelled read may still be running
                pieces.close()
        return transfer

    async def download(
        self,
        remote: Text,
        local: Text,
        *,
        user: User = None,
        follow_symlinks: bool = True,
        max_bytes: int | None = None,
        max_entries: int | None = None,
    ) -> Transfer:
        """Copy a file or a tree out, as `upload` copies one in.

        No sandbox can make this write outside `local`.
        """
        limits = {
            "max_bytes": _or(max_bytes, DEFAULT_DOWNLOAD_BYTES),
            "max_entries": _or(max_entries, DEFAULT_ENTRIES),
        }
        arguments = self._where(remote, user, follow_symlinks=follow_symlinks, **limits)
        with contextlib.closing(Unpacker(_local(local), **limits)) as unpacker:

            async def sink(stream: int, data: wire.Buffer) -> None:
                if stream == wire.STDOUT:
                    await self._requester.transport.blocking(lambda: unpacker.feed(data))

            await self._requester.call(operations.DOWNLOAD, arguments, sink=sink)
            return unpacker.finish()
