"""Lays out and locks the node's state directory, which one daemon holds at a time."""

import contextlib
import fcntl
import itertools
import json
import os
import secrets
import time
from pathlib import Path

from dsec.dsecd._native import remove_tree
from libdsec.atomic_files import replace_file
from libdsec.errors import AlreadyExists, InvalidArgument
from libdsec.versions import check_version

FORMAT = 2
"""Since format 2, related ids share a bucket, and the records may be in one file for each shard."""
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
    "docker-api",
    "trash",
)
"""The directories whose content matters only while the daemon or a sandbox runs."""
_OWNED = (*_SCRATCH, "trajectories", "rollouts", "kept-disks")
"""The directories that the daemon may delete, so that a new state directory must not have them."""


class StateDirectory:
    """A locked state directory, with the path of each thing in it and the node's id."""

    def __init__(self, path: Path) -> None:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path = path = path.resolve()
        self._lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise AlreadyExists(f"another dsecd is using the state directory {path}") from None

        self.containers = path / "containers"
        self.layers = path / "layers"
        self.layer_server = path / "layer-server"
        self.imports = path / "imports"
        self.forks = path / "forks"
        self.network = path / "network"
        self.gpu = path / "gpu"
        self.vms = path / "vms"
        self.run_code = path / "run-code"
        self.docker_api = path / "docker-api"
        self._trash = path / "trash"
        self.trajectories = path / "trajectories"
        self.rollouts = path / "rollouts"
        self.kept_disks = path / "kept-disks"
        self.draining = path / "draining"
        self.known_store = path / "store-url"
        self.swap = path / "swap"
        self.replies = path / "replies.db"
        self.claims = path / "claims.db"
        self.id_proof = path / "id-proof.json"
        self.cgroups = path / "cgroups.json"
        self.format, self.node_id = self._identify()

    @classmethod
    def first_free(cls, parent: Path) -> "StateDirectory":
        """Lock the first numbered directory in `parent` that is free, for an embedded daemon.

        Reusing a directory clears what a killed daemon left in it.
        """
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for number in itertools.count():
            with contextlib.suppress(AlreadyExists):
                return cls(parent / str(number))
        raise AssertionError("unreachable")

    def _identify(self) -> tuple[int, str]:
        """Return the format and the node's id, after choosing one if the directory is new."""
        file = self.path / "node.json"
        if not file.exists():
            if taken := [name for name in _OWNED if (self.path / name).exists()]:
                raise InvalidArgument(
                    f"{self.path} is not a DSec state directory, and its {taken[0]!r} would be "
                    "deleted; choose an empty directory"
                )
            node = {"format": FORMAT, "node_id": secrets.token_hex(NODE_ID_LENGTH // 2)}
            replace_file(file, json.dumps(node))
        node = json.loads(file.read_text())
        check_version(self.path, found=node["format"], supported=FORMAT)
        return node["format"], node["node_id"]

    def upgrade(self) -> None:
        """Note that the directory has today's format."""
        node = {"format": FORMAT, "node_id": self.node_id}
        replace_file(self.path / "node.json", json.dumps(node))
        self.format = FORMAT

    def records(self, shard: int) -> Path:
        return self.path / (f"records-{shard}.db" if shard else "records.db")

    def summaries(self, shard: int) -> Path:
        return self.path / f"summaries-{shard}.db"

    def launchers_lock(self, shard: int) -> Path:
        """Return the file that a shard's process and its launchers keep locked."""
        return self.containers / f"shard-{shard}.lock"

    def discard(self, path: Path) -> None:
        """Move a file or directory to the trash at once. `empty_trash` removes it."""
        try:
            path.rename(self._trash / secrets.token_hex(8))
        except OSError:
            remove_tree(path)

    def empty_trash(self) -> None:
        """Remove what has been discarded. This blocks.

        It retries for a minute, since a helper of a killed daemon may go on writing there for a
        while.
        """
        for _ in range(60):
            if not (left := [*self._trash.iterdir()]):
                break
            try:
                for directory in left:
                    remove_tree(directory)
            except OSError:
                time.sleep(1)

    def renew_scratch(self, prefix: str = "") -> None:
        """Discard what an earlier process left in `layers` and `imports`, by its file prefix.

        After a kill this needs no space, since the disk may be full.
        """
        for directory in (self._trash, self.containers, self.layers, self.imports):
            directory.mkdir(mode=0o700, exist_ok=True)
        for directory in (*self.layers.glob(f"{prefix}*"), *self.imports.glob(f"{prefix}*")):
            self.discard(directory)

    def free_disk_space(self) -> None:
        """Remove all sandboxes' files and the trash. This is for a full disk when none runs."""
        for directory in self.containers.glob("sandboxes/*"):
            remove_tree(directory)
        self.empty_trash()

    def clear_scratch(self) -> None:
        """Remove the scratch directories, unless cgroups on record show that something runs."""
        if self.cgroups.exists():
            return
        for name in _SCRATCH:
            remove_tree(self.path / name)

    def forget_records(self) -> None:
        """Remove what an earlier daemon recorded, since each embedded daemon starts afresh."""
        self.draining.unlink(missing_ok=True)
        for pattern in ("records*.db*", "summaries-*.db*", f"{self.replies.name}*"):
            for file in self.path.glob(pattern):
                file.unlink()
        remove_tree(self.kept_disks)
        remove_tree(self.trajectories)
        remove_tree(self.rollouts)
