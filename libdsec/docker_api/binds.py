"""Bind mounts, as copies that are brought up to date whenever a process starts or ends.

Each bind remembers a fingerprint of every path as both sides last had it. So only what one side
has changed is written to the other, and a path that both have changed is noticed.
"""

import contextlib
import hashlib
import itertools
import json
import posixpath
import subprocess
import sys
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
        """Find both ends, before the container is made. A read-only bind gives a layer."""
        real = await self._on_host("make" if self.makes_source else "resolve", caller, None, None)
        self.real_source = real.decode(errors="surrogateescape")
        place = await steps.locate(image, self.target)
        self.real_target = place["path"].decode(errors="surrogateescape")
        if self.real_target.split("/")[:2] in ([""], ["", "dev"], ["", "proc"], ["", "sys"]):
            raise HttpError(501, f"DSec cannot bind anything at {self.target!r}")
        async with self._read_source(caller) as entries:  # What cannot be copied is refused now.
            if not self.is_read_only:
                return None
            self.shared = await _fingerprints(entries)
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
            is_first = not self.shared
            # A mount hides what the image has there.
            hidden = [""] if is_first and entries[0].info.isdir() else []
            for path in hidden or _in_the_way(changed, self.shared, found):
                await sandbox.remove(
                    self.real_target + path, user=0, recursive=True, missing_ok=True
                )
            await trees.upload(sandbox, self.real_target, [x for x in entries if x.path in changed])
        self.shared = found

    async def copy_out(self, sandbox: Sandbox, caller: Caller) -> None:
        """Give the host what the container has changed."""
        if self.is_read_only or not self.shared:
            return
        async with contextlib.AsyncExitStack() as stack:
            try:
                everything = await stack.enter_async_context(
                    trees.download(sandbox, self.real_target, follow=False)
                )
            except (FileNotFoundError, NotADirectoryError):
                return  # It has removed or moved the mount, which Docker would have refused.
            entries = [each for each in everything if not each.info.isfifo()]
            found = await _fingerprints(entries)
            if found.get("", "").partition(" ")[0] != self.shared[""].partition(" ")[0]:
                return  # It has replaced the mount with another kind of file.
            if changed := _differences(self.shared, found):
                await self._write_changes(caller, entries, found, changed)

    async def _write_changes(
        self, caller: Caller, entries: list[Entry], found: Fingerprints, changed: set[str]
    ) -> None:
        async with self._read_source(caller) as on_host:
            hosts = await _fingerprints(on_host)
        unequal = changed & _differences(hosts, found)
        if conflicts := unequal & _differences(self.shared, hosts):
            path = posixpath.normpath(self.source + min(conflicts))
            raise HttpError(
                501, f"DSec cannot merge what the host and the container did to {path!r}"
            )
        if entries[0].info.isdir():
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
