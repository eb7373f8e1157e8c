"""Stores the little of a container that is of this machine alone: its binds and its ports.

That must not be on the node, where any user of the project could forge it, and so have files read
and written here.
"""

import contextlib
import dataclasses
import json
import logging
import os
import stat
from dataclasses import dataclass, field
from pathlib import Path

from libdsec.atomic_files import replace_file
from libdsec.docker_api.binds import Bind
from libdsec.docker_api.ports import Binding
from libdsec.errors import InvalidArgument
from libdsec.local_sockets import Caller
from libdsec.versions import check_version

FORMAT = 1

log = logging.getLogger("dsec.docker_api")


@dataclass
class LocalRecord:
    """What a later server needs in order to go on looking after a container."""

    caller: Caller
    """The user whose rights its binds and its ports have."""
    binds: list[Bind] = field(default_factory=list)
    ports: list[Binding] = field(default_factory=list)
    """The ports that are published now."""
    settled_run: str = ""
    """The last run whose changes have been copied out."""
    failure: str = ""
    """Why a copy has failed, if one has."""


class LocalRecords:
    """A private directory with one file for each container that has a `LocalRecord`."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = directory.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
            raise InvalidArgument(f"{directory} must be a directory that only this user can enter")
        self._directory = directory

    def ids(self) -> list[str]:
        return [each.stem for each in self._directory.glob("*.json")]

    def load(self, sandbox_id: str) -> LocalRecord | None:
        path = self._directory / f"{sandbox_id}.json"
        try:
            stored = json.loads(path.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:
            log.error("a container's record is damaged", extra={"file": path})
            return None
        check_version(path, found=stored.pop("format"), supported=FORMAT)
        stored["caller"] = Caller(*stored["caller"])
        stored["binds"] = [Bind(**each) for each in stored["binds"]]
        stored["ports"] = [Binding(*each) for each in stored["ports"]]
        return LocalRecord(**stored)

    def save(self, sandbox_id: str, record: LocalRecord) -> None:
        stored = vars(record) | {"format": FORMAT}
        text = json.dumps(stored, default=dataclasses.asdict)
        replace_file(self._directory / f"{sandbox_id}.json", text, durable=False)

    def remove(self, sandbox_id: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            (self._directory / f"{sandbox_id}.json").unlink()
