"""Bind mounts, as copies that are brought up to date whenever a process starts or ends.

Each bind remembers a fingerprint of every path as both sides last had it. So only what one side
has changed is written to the other, and a path that both have changed is noticed.
"""

import contextlib
import hashlib
import itertools
import json
import posixpath
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field
from typing import IO

import anyio
from anyio import to_thread

from libdsec.building.mounts import placed_over
from libdsec.building.steps import Steps, key_of
from libdsec.building.trees import Entry, content
from libdsec.docker_api import host_files, trees
from libdsec.errors import Unauthorized
from libdsec.http_server import HttpError
from libdsec.image_directory import STEP_PREFIX
from libdsec.local_sockets import Caller
from libdsec.sandbox import Sandbox

Fingerprints = dict[str, str]
_DIRECTORY = "directory"


def _fingerprint(entry: Entry) -> str:
    if entry.info.isdir():
        return _DIRECTORY
    if entry.info.issym():
        return f"link {entry.info.linkname}"
    digest = hashlib.blake2b(digest_size=16)
    for piece in content(entry):
        digest.update(piece)
    mode = entry.info.mode & 0o777 if entry.path else 0  # A bound file keeps its own.
    return f"file {mode:o} {digest.hexdigest()}"


async def _fingerprints(entries: Iterable[Entry]) -> Fingerprints:
    return await to_thread.run_sync(lambda: {each.path: _fingerprint(each) for each in entries})


def _differences(old: Fingerprints, new: Fingerprints) -> set[str]:
    return {path for path in old.keys() | new.keys() if old.get(path) != new.get(path)}


def _in_the_way(changed: Iterable[str], old: Fingerprints, new: Fingerprints) -> list[str]:
    """Return the paths to remove, the deepest first: those that are gone or of another kind."""
    paths = [
        path
        for path in changed
        if path in old and (path not in new or _DIRECTORY in (old[path], new[path]))
    ]
    return sorted(paths, reverse=True)


async def _mount_points(sandbox: Sandbox) -> list[str]:
    table = await sandbox.read_file("/proc/self/mounts", user=0)
    escaped = (line.split(b" ")[1] for line in table.split(b"\n") if line)
    paths = (re.sub(rb"\\([0-7]{3})", lambda x: bytes([int(x[1], 8)]), each) for each in escaped)
    return [each.decode(errors="surrogateescape") for each in paths]


@dataclass
class Bind:
    """One bind mount. All its fields are stored as JSON."""

    source: str
    target: str
    is_read_only: bool
    makes_source: bool
    propagation: str = "rprivate"
    real_source: str = ""
    real_target: str = ""
    is_mount_point: bool = False
    """A writable directory is one if the token allows, so that the container cannot move it."""
    shared: Fingerprints = field(default_factory=dict)
    """What both sides had at the last copy. This is empty before the first."""

    async def _on_host(
        self, action: str, caller: Caller, stdin: IO[bytes] | None, stdout: IO[bytes] | None
    ) -> bytes:
        ids = map(str, [caller.uid, caller.gid, *caller.groups])
        path = self.real_source or self.source
        command = [sys.executable, "-Pm", host_files.__name__, action, path, *ids]
        done = await anyio.run_process(
            command,
            stdin=stdin or subprocess.DEVNULL,
            stdout=stdout or subprocess.PIPE,
            check=False,
        )
        if done.returncode:
            status = 501 if done.returncode == host_files.CANNOT_COPY else 400
            cause = done.stderr.decode(errors="replace").strip()
            raise HttpError(status, f"DSec cannot copy the bind mount {self.source!r}: {cause}")
        return done.stdout

    @contextlib.asynccontextmanager
    async def _read_source(self, caller: Caller) -> AsyncIterator[list[Entry]]:
        with tempfile.TemporaryFile(prefix="dsec-docker-") as archive:
            await self._on_host("read", caller, None, archive)
            archive.seek(0)
            yield await to_thread.run_sync(trees.in_archive, archive)

    async def prepare(self, steps: Steps, image: str, caller: Caller) -> str | None:
        """Find both ends, before the container is made. Return the layer that it needs."""
        real = await self._on_host("make" if self.makes_source else "resolve", caller, None, None)
        self.real_source = real.decode(errors="surrogateescape")
        place = await steps.locate(image, self.target)
        self.real_target = place["path"].decode(errors="surrogateescape")
        if self.real_target.split("/")[:2] in ([""], ["", "dev"], ["", "proc"], ["", "sys"]):
            raise HttpError(501, f"DSec cannot bind anything at {self.target!r}")
        async with self._read_source(caller) as entries:  # What cannot be copied is refused now.
            if self.is_read_only:
                self.shared = await _fingerprints(entries)
                return await self._layer_of(steps, entries)
            if not entries[0].info.isdir():
                return None
        empty = tarfile.TarInfo()
        empty.type, empty.mode = tarfile.DIRTYPE, 0o755
        try:
            layer = await self._layer_of(steps, [Entry("", empty)])
        except Unauthorized:  # The token may not store layers.
            return None
        self.is_mount_point = True
        return layer

    async def _layer_of(self, steps: Steps, entries: list[Entry]) -> str:
        """Return a layer that has these entries at the target, and hides what the image has."""
        facts = [(x.path, x.info.mode, x.info.uid, x.info.gid, x.info.mtime) for x in entries]
        key = key_of("bind", self.real_target, self.shared, facts)
        placed = placed_over(self.real_target, entries)
        return await steps.cached(key) or await steps.add_layer(STEP_PREFIX + key, placed)

    async def copy_in(self, sandbox: Sandbox, caller: Caller) -> None:
        """Give the container what the host has changed."""
        async with self._read_source(caller) as entries:
            found = await _fingerprints(entries)
            changed = _differences(self.shared, found)
            if not changed:
                return
            if self.is_read_only:
                raise HttpError(
                    501, f"DSec cannot pass a change to {self.source!r} into a read-only mount"
                )
            if self.shared:
                async with self._read_target(sandbox) as inside:
                    self._refuse_conflicts(found, await _fingerprints(inside))
            removed = _in_the_way(changed, self.shared, found)
            if not (self.shared or self.is_mount_point) and entries[0].info.isdir():
                removed = [""]  # A mount hides what the image has there.
            for path in removed:
                await sandbox.remove(
                    self.real_target + path, user=0, recursive=True, missing_ok=True
                )
            await trees.upload(sandbox, self.real_target, [x for x in entries if x.path in changed])
        self.shared = found

    @contextlib.asynccontextmanager
    async def _read_target(self, sandbox: Sandbox) -> AsyncIterator[list[Entry]]:
        """Read the container's side, unless something else has taken its place."""
        moved = HttpError(501, f"the container has moved or replaced {self.target!r}")
        async with contextlib.AsyncExitStack() as stack:
            try:
                download = trees.download(sandbox, self.real_target, follow=False)
                entries = await stack.enter_async_context(download)
            except (FileNotFoundError, NotADirectoryError):
                raise moved from None
            if self.is_mount_point:
                is_the_same = self.real_target in await _mount_points(sandbox)
            else:
                has_kind = tarfile.TarInfo.isreg
                if self.shared[""] == _DIRECTORY:
                    has_kind = tarfile.TarInfo.isdir
                is_the_same = bool(entries) and has_kind(entries[0].info)
            if not is_the_same:
                raise moved
            yield [each for each in entries if not each.info.isfifo()]

    def _refuse_conflicts(self, one_side: Fingerprints, other_side: Fingerprints) -> None:
        on_both = _differences(self.shared, one_side) & _differences(self.shared, other_side)
        if conflicts := on_both & _differences(one_side, other_side):
            path = posixpath.normpath(self.source + min(conflicts))
            raise HttpError(
                501, f"DSec cannot merge what the host and the container did to {path!r}"
            )

    async def copy_out(self, sandbox: Sandbox, caller: Caller) -> None:
        """Give the host what the container has changed."""
        if self.is_read_only or not self.shared:
            return
        async with self._read_target(sandbox) as entries:
            found = await _fingerprints(entries)
            if changed := _differences(self.shared, found):
                with anyio.CancelScope(shield=True):  # No file of the host stays half written.
                    await self._write_changes(caller, entries, found, changed)

    async def _write_changes(
        self, caller: Caller, entries: list[Entry], found: Fingerprints, changed: set[str]
    ) -> None:
        async with self._read_source(caller) as on_host:
            hosts = await _fingerprints(on_host)
        self._refuse_conflicts(hosts, found)
        unequal = changed & _differences(hosts, found)
        if entries[0].info.isdir():
            if not self.is_mount_point and _in_the_way(unequal, hosts, found):
                # The container may have moved the directory away, and made another.
                raise HttpError(403, "passing on a deletion needs the permission 'images'")
            action = "write"
            removed = json.dumps(_in_the_way(unequal, hosts, found)).encode() + b"\n"
            stream = trees.TreeStream(each for each in entries if each.path in unequal)
            pieces: Iterable[bytes] = itertools.chain([removed], stream.pieces())
        else:
            action = "overwrite"
            pieces = content(entries[0])
        with tempfile.TemporaryFile(prefix="dsec-docker-") as changes:
            await to_thread.run_sync(changes.writelines, pieces)
            changes.seek(0)
            await self._on_host(action, caller, changes, None)
        self.shared = found
