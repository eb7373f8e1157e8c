"""Stores the changes of sandboxes that have ended, within a quota and the logs' retention.

Each has a directory, named after its id, with its layers as `0`, `1` and so on, and `disk.json`.
The layers are hard links to local layers, so they take no time to put there or to use again.
"""

import contextlib
import dataclasses
import json
import logging
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import trio

from dsec.dsecd.common.role import Role
from dsec.dsecd.config.node_config import Config
from dsec.dsecd.outcomes.outcomes import Outcomes
from dsec.dsecd.sandboxes.sandbox import Sandbox, Setup, ended_error
from dsec.lazyfs.local_layers import LocalLayers
from libdsec.errors import Unavailable
from libdsec.results import SandboxInfo, from_wire
from libdsec.versions import check_version

FORMAT = 1
_DESCRIPTION = "disk.json"
_MAX_DISKS = 100_000
_LONGEST_SWEEP_INTERVAL_S = 600

log = logging.getLogger("dsec.node")


class _Disk(NamedTuple):
    kept_at: float
    size: int


def _lasting_setup(sandbox: Sandbox) -> Setup:
    """Return what a later fork needs. That starts no process, and is given no secret."""
    setup = sandbox.setup
    return Setup(
        environment=sandbox.secrets.shown(setup.environment),
        shell_init=sandbox.secrets.shown_text(setup.shell_init),
        main=None,
        healthcheck=None,
        images=setup.images,
    )


class KeptDisks:
    """One shard's kept disks. All shards share the directory, and each has a part of the quota."""

    def __init__(
        self,
        directory: Path,
        config: Config,
        role: Role,
        local: LocalLayers,
        outcomes: Outcomes,
        discard: Callable[[Path], None],
    ) -> None:
        directory.mkdir(mode=0o700, exist_ok=True)
        self._directory = directory
        self._role = role
        self._local = local
        self._outcomes = outcomes
        self._discard = discard
        self._retention_s = config.log_retention_s
        total = shutil.disk_usage(directory).total // 20
        if config.kept_disks_mb is not None:
            total = config.kept_disks_mb << 20
        self._quota = total // role.shard_count
        self.largest = self._quota // 4
        """The size of the largest disk that is kept, so that no single one displaces all others."""
        self._disks: dict[str, _Disk] = {}
        """The oldest comes first."""
        self._used = 0

    def load(self) -> None:
        """Find the disks that an earlier daemon has kept, and remove any that it did not finish."""
        found = {}
        for path in (x for x in self._directory.iterdir() if self._role.owns(x.name)):
            try:
                kept_at = (path / _DESCRIPTION).stat().st_mtime
                found[path.name] = _Disk(kept_at, sum(x.stat().st_size for x in path.iterdir()))
            except OSError:
                self._discard(path)
        self._disks = dict(sorted(found.items(), key=lambda item: item[1]))
        self._used = sum(each.size for each in found.values())

    def add(self, sandbox: Sandbox, layers: Sequence[str]) -> None:
        """Keep a sandbox's changes, which are in local layers. Older disks make room for them."""
        sandbox_id = sandbox.info.id
        setup = dataclasses.replace(_lasting_setup(sandbox), local_layers=layers)
        text = json.dumps({"format": FORMAT, "setup": vars(setup)})
        size = len(text) + sum(map(self._local.size, layers))
        if size > self.largest:
            raise Unavailable("its changes are larger than kept_disks_mb allows")
        path = self._directory / sandbox_id
        self._remove(sandbox_id)
        try:
            path.mkdir()
            for number, name in enumerate(layers):
                os.link(self._local.file(name), path / str(number))
            (path / "unfinished").write_text(text)
            (path / "unfinished").rename(path / _DESCRIPTION)
        except OSError:
            self._discard(path)
            raise
        self._disks[sandbox_id] = _Disk(time.time(), size)
        self._used += size
        self._outcomes.amend(sandbox_id, has_kept_disk=True)
        while self._used > self._quota or len(self._disks) * self._role.shard_count > _MAX_DISKS:
            self.remove_oldest()

    def _remove(self, sandbox_id: str) -> None:
        if disk := self._disks.pop(sandbox_id, None):
            self._used -= disk.size
            self._discard(self._directory / sandbox_id)
            self._outcomes.amend(sandbox_id, has_kept_disk=False)

    def remove_oldest(self) -> None:
        if self._disks:
            self._remove(next(iter(self._disks)))

    def make_room(self, size: float) -> None:
        """Give up the oldest disks, to free that many bytes if there are so many."""
        goal = self._used - size
        while self._disks and self._used > goal:
            log.warning("kept disk removed for room", extra={"sandbox": next(iter(self._disks))})
            self.remove_oldest()

    async def keep_sweeping(self) -> None:
        while True:
            expiry = time.time() - self._retention_s
            while self._disks and next(iter(self._disks.values())).kept_at < expiry:
                self.remove_oldest()
                await trio.lowlevel.checkpoint()
            await trio.sleep(min(self._retention_s / 4, _LONGEST_SWEEP_INTERVAL_S))

    @contextlib.contextmanager
    def opened(self, info: SandboxInfo) -> Iterator[Setup]:
        """Yield an ended sandbox's setup, whose local layers are held for the block."""
        if info.id not in self._disks:
            error = ended_error(info)
            why = "keep_disk did not ask for it"
            if info.keep_disk != "never":
                why = f"keep_disk is {info.keep_disk!r}, and `docs/jobs.md` says when that applies"
            raise type(error)(
                f"{error}, and its disk is not kept: {why}", error.reason, error.fault
            )
        path = self._directory / info.id
        with contextlib.ExitStack() as stack:
            try:
                stored = json.loads((path / _DESCRIPTION).read_bytes())
                check_version(path, found=stored["format"], supported=FORMAT)
                setup = from_wire(Setup, stored["setup"])
                names = [secrets.token_hex(16) for _ in setup.local_layers]
                stack.enter_context(self._local.held(names))
                for number, name in enumerate(names):
                    os.link(path / str(number), self._local.file(name))
            except (OSError, ValueError) as error:
                raise Unavailable(f"cannot open the kept disk: {error}") from None
            yield dataclasses.replace(setup, local_layers=names)
