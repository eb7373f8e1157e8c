"""Which sandbox or rollout each key of a job stands for."""

import contextlib
import json
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, NamedTuple

import trio

from dsec.dsecd.trajectories import fingerprints
from libdsec.errors import AlreadyExists, SandboxLost, Unavailable
from libdsec.projects import ROOT

FORMAT = 1


class Holder(NamedTuple):
    id: str
    request: str
    fields: dict[str, str]
    """A digest of each argument that it was made with."""
    is_made: bool = True

    @classmethod
    def of(cls, id: str, request_id: bytes, arguments: dict[str, Any]) -> "Holder":
        fields = {name: fingerprints.of_value(value).hex() for name, value in arguments.items()}
        return cls(id, request_id.hex(), fields)


class Key(NamedTuple):
    kind: str
    job: str | None
    text: str
    project: str = ROOT

    def check(self, holder: Holder, asker: Holder, replay: bool) -> None:
        """Raises unless the request may have what holds the key."""
        taken = f"the {self.kind} {holder.id[:12]} has the key {self.text!r}"
        if not replay and asker.request != holder.request:
            raise AlreadyExists(f"{taken}; pass replay=True to go on with it")
        if differing := {name for name, _ in holder.fields.items() ^ asker.fields.items()}:
            raise AlreadyExists(
                f"{taken}, and was made with another {', '.join(sorted(differing))}"
            )


class Keys:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._busy: dict[Key, trio.Event] = {}

    def _path(self, key: Key) -> Path:
        return self.folder / fingerprints.of_value([*key][: 3 + (key.project != ROOT)]).hex()

    @contextlib.asynccontextmanager
    async def turn(self, key: Key) -> AsyncIterator[Holder | None]:
        while key in self._busy:
            await self._busy[key].wait()
        self._busy[key] = trio.Event()
        try:
            yield self.read(self._path(key))
        finally:
            self._busy.pop(key).set()

    @staticmethod
    def read(path: Path) -> Holder | None:
        try:
            record = json.loads(path.read_text())
        except FileNotFoundError:
            return None
        except ValueError:
            raise SandboxLost("the record of this key was lost with the node's host") from None
        except OSError as error:
            raise Unavailable(f"the node cannot read its record of a key: {error}") from None
        return Holder(*(record[name] for name in Holder._fields if name in record))

    def drop(self, key: Key) -> None:
        with contextlib.suppress(OSError):
            self._path(key).unlink()

    def put(self, key: Key, holder: Holder) -> None:
        draft = self._path(key).with_suffix(".draft")
        try:
            draft.write_text(json.dumps({"format": FORMAT, **holder._asdict()}))
            os.rename(draft, self._path(key))
        except OSError as error:
            raise Unavailable(f"the node cannot record the key: {error.strerror}") from None
