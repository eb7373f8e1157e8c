"""The node's state folder, which one daemon holds at a time."""

import contextlib
import fcntl
import itertools
import json
import os
import secrets
import time
from pathlib import Path

from dsec.dsecd._native import remove_tree
from dsec.dsecd.common.files import replace_file
from libdsec.errors import AlreadyExists, InvalidArgument, Unsupported

FORMAT = 1
NODE_ID_LENGTH = 12
_SCRATCH = (
    "containers",
    "layers",
    "layer-server",
    "imports",
    "forks",
    "network",
    "gpu",
    "vms",
    "run-code",
    "trash",
)
_OWNED = (*_SCRATCH, "trajectories", "rollouts")


class StateFolder:
    def __init__(self, path: Path) -> None:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path = path = path.resolve()
        self._lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise AlreadyExists(f"another dsecd is using the state folder {path}") from None

        scratch = (path / each for each in _SCRATCH)
        self.containers, self.layers, self.layer_server, self.imports, *rest = scratch
        self.forks, self.network, self.gpu, self.vms, self.run_code, self._trash = rest
        self.trajectories = path / "trajectories"
        self.rollouts = path / "rollouts"
        self.draining = path / "draining"
        self.known_store = path / "store-url"
        self.swap = path / "swap"
        self.records = path / "records.db"
        self.replies = path / "replies.db"
        self.claims = path / "claims.db"
        self.cgroups = path / "cgroups.json"
        self.node_id = self._identify()

    @classmethod
    def first_free(cls, parent: Path) -> "StateFolder":
        """For an embedded daemon. Reusing a folder clears what a killed daemon left in it."""
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for number in itertools.count():
            with contextlib.suppress(AlreadyExists):
                return cls(parent / str(number))
        raise AssertionError("unreachable")

    def _identify(self) -> str:
        file = self.path / "node.json"
        if not file.exists():
            if taken := [name for name in _OWNED if (self.path / name).exists()]:
                raise InvalidArgument(
                    f"{self.path} is not a DSec state folder, and its {taken[0]!r} would be "
                    "deleted; choose an empty folder"
                )
            node = {"format": FORMAT, "node_id": secrets.token_hex(NODE_ID_LENGTH // 2)}
            replace_file(file, json.dumps(node))
        node = json.loads(file.read_text())
        if node["format"] != FORMAT:
            raise Unsupported(f"{self.path} was written by a newer release; upgrade DSec")
        return str(node["node_id"])

    def discard(self, path: Path) -> None:
        """Moves it out of the way at once. `empty_trash` removes it."""
        try:
            path.rename(self._trash / secrets.token_hex(8))
        except OSError:
            remove_tree(path)

    def empty_trash(self) -> None:
        """It blocks. A helper of a daemon that was killed may go on writing there for a while."""
        for _ in range(60):
            if not (left := [*self._trash.iterdir()]):
                break
            try:
                for folder in left:
                    remove_tree(folder)
            except OSError:
                time.sleep(1)

    def renew_scratch(self) -> None:
        """After a kill it needs no space, since the disk may be full."""
        for folder in (self._trash, self.layers, self.imports):
            folder.mkdir(mode=0o700, exist_ok=True)
        for folder in (*self.layers.iterdir(), *self.imports.iterdir()):
            self.discard(folder)

    def make_room(self) -> None:
        """For a full disk, when no sandbox is running."""
        for folder in self.containers.glob("sandboxes/*"):
            remove_tree(folder)
        self.empty_trash()

    def clear_scratch(self) -> None:
        """It does nothing while the cgroups are on record, as they are while anything runs."""
        for name in () if self.cgroups.exists() else _SCRATCH:
            remove_tree(self.path / name)

    def forget_records(self) -> None:
        """Remove what an earlier daemon recorded, since each embedded daemon starts afresh."""
        self.draining.unlink(missing_ok=True)
        for database in (self.records, self.replies):
            for file in self.path.glob(f"{database.name}*"):
                file.unlink()
        remove_tree(self.trajectories)
        remove_tree(self.rollouts)
