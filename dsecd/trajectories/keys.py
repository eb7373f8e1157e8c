"""Records which sandbox or rollout each key of a job stands for, in one small file for each key."""

import contextlib
import fcntl
import functools
import json
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, NamedTuple

import trio

from dsec.dsecd.trajectories import fingerprints
from libdsec.atomic_files import replace_file
from libdsec.errors import AlreadyExists, SandboxLost, Unavailable
from libdsec.projects import ROOT

FORMAT = 1
_LOCK_RETRY_S = 0.01


class KeyHolder(NamedTuple):
    """The sandbox or rollout that has a key, with the request that created it."""

    id: str
    request: str
    fields: dict[str, str]
    """The fingerprint of each argument of that request, by name."""
    is_made: bool = True
    """This is False until the create has succeeded, or until the rollout has been collected."""

    @classmethod
    def of(cls, id: str, request_id: bytes, arguments: dict[str, Any]) -> "KeyHolder":
        """Describe what a request would create."""
        fields = {name: fingerprints.of_value(value).hex() for name, value in arguments.items()}
        return cls(id, request_id.hex(), fields)


class JobKey(NamedTuple):
    """A name that a trainer gives to a sandbox or rollout, to find it again after a restart.

    `text` is unique within its `kind` ("sandbox" or "rollout"), its job and its project.
    """

    kind: str
    job: str | None
    text: str
    project: str = ROOT

    def check(self, holder: KeyHolder, asker: KeyHolder, replay: bool) -> None:
        """Raise AlreadyExists unless the request `asker` may be given the key's present holder."""
        taken = f"the {self.kind} {holder.id[:12]} has the key {self.text!r}"
        if not replay and asker.request != holder.request:
            raise AlreadyExists(f"{taken}; pass replay=True to go on with it")
        if differing := {name for name, _ in holder.fields.items() ^ asker.fields.items()}:
            raise AlreadyExists(
                f"{taken}, and was made with another {', '.join(sorted(differing))}"
            )


class Keys:
    """The directory of keys, with a lock for each key.

    If several shards share it, a key's lock is also a lock on one byte of a file beside it.
    """

    def __init__(self, directory: Path, *, is_shared: bool) -> None:
        self.directory = directory
        self._is_shared = is_shared
        self._locked: dict[JobKey, trio.Event] = {}

    def _path(self, key: JobKey) -> Path:
        parts = [key.kind, key.job, key.text]
        if key.project != ROOT:  # the names of the root project's stored files leave it out
            parts.append(key.project)
        return self.directory / fingerprints.of_value(parts).hex()

    @contextlib.asynccontextmanager
    async def lock(self, key: JobKey) -> AsyncIterator[KeyHolder | None]:
        """Lock a key for the length of the block, and yield its holder, or None if it is free."""
        while key in self._locked:
            await self._locked[key].wait()
        self._locked[key] = trio.Event()
        path = self._path(key)
        try:
            async with self._keep_other_shards_out(byte=int(path.name[:15], 16)):
                yield self.read(path)
        finally:
            self._locked.pop(key).set()

    @functools.cached_property
    def _lock_file(self) -> int:
        return os.open(self.directory.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o600)

    @contextlib.asynccontextmanager
    async def _keep_other_shards_out(self, byte: int) -> AsyncIterator[None]:
        if not self._is_shared:
            yield
            return
        while True:
            try:
                fcntl.lockf(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
                break
            except BlockingIOError:
                await trio.sleep(_LOCK_RETRY_S)
            except OSError as error:
                raise Unavailable(f"the node cannot lock a key: {error.strerror}") from None
        try:
            yield
        finally:
            fcntl.lockf(self._lock_file, fcntl.LOCK_UN, 1, byte)

    @staticmethod
    def read(path: Path) -> KeyHolder | None:
        """Load a key's file, or return None if there is none."""
        try:
            record = json.loads(path.read_text())
        except FileNotFoundError:
            return None
        except ValueError:
            raise SandboxLost("the record of this key was lost with the node's host") from None
        except OSError as error:
            raise Unavailable(f"the node cannot read its record of a key: {error}") from None
        return KeyHolder(
            id=record["id"],
            request=record["request"],
            fields=record["fields"],
            is_made=record["is_made"],
        )

    def drop(self, key: JobKey) -> None:
        with contextlib.suppress(OSError):
            self._path(key).unlink()

    def put(self, key: JobKey, holder: KeyHolder) -> None:
        record = json.dumps({"format": FORMAT, **holder._asdict()})
        try:
            replace_file(self._path(key), record, durable=False)
        except OSError as error:
            raise Unavailable(f"the node cannot record the key: {error.strerror}") from None
