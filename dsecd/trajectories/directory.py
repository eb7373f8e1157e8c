"""Holds the node's trajectories: starts them, finds them, and in time removes them."""

import contextlib
import logging
import math
import os
import re
import shutil
import time
import weakref
from collections import deque
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any, NamedTuple

import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.common.board import Board, Figure
from dsec.dsecd.config.node_config import Config
from dsec.dsecd.core.record_file import NO_ID, RecordFile, encode
from dsec.dsecd.trajectories import records
from dsec.dsecd.trajectories.inputs import Inputs
from dsec.dsecd.trajectories.keys import Keys
from dsec.dsecd.trajectories.secrets import Secrets
from dsec.dsecd.trajectories.trajectory import LogBudget, Trajectory
from libdsec.errors import DSecError, Unavailable
from libdsec.results import SandboxInfo
from libdsec.versions import check_version

log = logging.getLogger("dsec.trajectories")

_ID = re.compile("[0-9a-f]{32}")
_BLOCK_BYTES = 4096
_MAX_LOGS = 500_000
_MAX_RECENT = 256
_LONGEST_SWEEP_INTERVAL_S = 600
_INPUT_LIFE_S = 3600


class _EndedLog(NamedTuple):
    """The log of a sandbox that has ended, which a sweep may remove."""

    entry: os.DirEntry[str]
    is_keyed: bool
    changed_at: float
    size: int


class Trajectories:
    """The directory with every sandbox's log, the jobs' keys, and the inputs of running steps.

    The logs of sandboxes with a key are kept apart. Only they can be replayed, so they are the last
    to be removed when space is short. All shards share the directory, and each looks after its own
    sandboxes' logs.
    """

    def __init__(
        self, directory: Path, config: Config, spare_bytes: Callable[[], float], board: Board
    ) -> None:
        """`spare_bytes` returns how much the node may still write to the disk."""
        self._role = board.role
        self._plain = directory / "logs"
        self._keyed = directory / "keyed-logs"
        self.keys = Keys(directory / "keys", is_shared=not board.role.is_alone)
        self.inputs = Inputs(directory / "inputs", spare_bytes)
        for each in (
            directory,
            self._plain,
            self._keyed,
            self.keys.directory,
            self.inputs.directory,
        ):
            each.mkdir(mode=0o700, exist_ok=True)
        if config.log_total_mb:
            total = config.log_total_mb << 20
        else:
            total = shutil.disk_usage(directory).total // 10
        self.budget = LogBudget(
            per_log=config.log_quota_mb << 20,
            total=total,
            spare_bytes=spare_bytes,
            by_shard=board[Figure.LOG_BYTES],
        )
        self.is_on = config.log_trajectories
        self.replay_timeout_s = config.replay_patience_s
        self._retention_s = config.log_retention_s
        most_logs = min(_MAX_LOGS, os.statvfs(directory).f_files // 20 or _MAX_LOGS)
        self._most_logs = most_logs // board.role.shard_count
        self._logs_until_sweep = 0
        self._board = board
        board.listen(lambda: self.budget.spend(0))  # Another shard's logs may have grown.
        self._open = weakref.WeakValueDictionary[str, Trajectory]()
        self._recent = deque[Trajectory](maxlen=_MAX_RECENT)
        """This keeps the logs that were last opened alive, so that a replay reads its log once."""

    def _directory_of(self, info: SandboxInfo) -> Path:
        return self._keyed if info.key else self._plain

    def begin(
        self, info: SandboxInfo, request_id: bytes, arguments: dict[str, Any], secrets: Secrets
    ) -> Trajectory | None:
        """Start a new sandbox's log, and begin its first step, the create.

        Return None if logging is off, or if the log cannot be written.
        """
        if not self.is_on:
            return None
        resolved = {
            "image_digest": info.image_digest,
            "layer_digests": info.layer_digests,
            "hostname": info.hostname,
        }
        create = records.Begin(
            time=info.created_at,
            operation="create",
            arguments=secrets.hide(arguments | {"settled": resolved}),
            run=None,
            fingerprint=None,
        )
        head = encode(records.HEAD, NO_ID, {"format": records.FORMAT, "project": info.project})
        trajectory = Trajectory(RecordFile(f"{self._directory_of(info)}/{info.id}"), self.budget)
        trajectory.is_live = True
        if not trajectory.append(head + encode(records.BEGIN, request_id, create)):
            return None
        self.budget.spend(_BLOCK_BYTES)
        self._logs_until_sweep -= 1
        if self._logs_until_sweep < 0:
            self.budget.sweep_is_due.set()
        self._open[info.id] = trajectory
        return trajectory

    def import_log(self, info: SandboxInfo, source: Path) -> None:
        """Copy in the log of a sandbox that has moved here from another node. This blocks."""
        self._open.pop(info.id, None)
        path = shutil.copyfile(source, self._directory_of(info) / info.id)
        self.budget.by_shard.own += path.stat().st_size

    def has(self, sandbox_id: str) -> bool:
        """Return whether the node has a sandbox's log. Another shard's is not opened for that."""
        if self._role.owns(sandbox_id):
            return self.find(sandbox_id) is not None
        return any((directory / sandbox_id).exists() for directory in (self._keyed, self._plain))

    def find(self, sandbox_id: str) -> Trajectory | None:
        """Return the log of a live or ended sandbox, or None if the node has none it can read."""
        if found := self._open.get(sandbox_id):
            return found
        if not _ID.fullmatch(sandbox_id):
            return None
        for directory in (self._keyed, self._plain):
            with contextlib.suppress(OSError, Unavailable):
                file = RecordFile.open(f"{directory}/{sandbox_id}")
                check_version(file.path, found=file.read(0)["format"], supported=records.FORMAT)
                found = self._open[sandbox_id] = Trajectory(file, self.budget)
                self._recent.append(found)
                return found
        return None

    def _survey(self, live: Container[str]) -> tuple[list[os.DirEntry[str]], int, int]:
        """Return the logs to remove, and the bytes and the number of the others. This blocks."""
        ended: list[_EndedLog] = []
        used = count = 0
        for directory in (self._plain, self._keyed):
            with os.scandir(directory) as entries:
                for entry in entries:
                    if not self._role.owns(entry.name):
                        continue
                    info = entry.stat()
                    size = math.ceil(info.st_size / _BLOCK_BYTES) * _BLOCK_BYTES
                    used += size
                    count += 1
                    if entry.name not in live:
                        ended.append(
                            _EndedLog(entry, directory is self._keyed, info.st_mtime, size)
                        )
        # Each shard gives up the same share of its logs.
        of_node = max(1, used + sum(self.budget.by_shard.others()))
        allowed = used * (self.budget.total * 3 // 4) / of_node
        to_remove = []
        expiry = time.time() - self._retention_s
        # Expired logs go first, then those without a key, and within each kind the oldest.
        ended.sort(key=lambda each: (each.changed_at >= expiry, each.is_keyed, each.changed_at))
        for each in ended:
            has_expired = each.changed_at < expiry
            is_over_budget = used > allowed or count > self._most_logs
            if has_expired or is_over_budget:
                to_remove.append(each.entry)
                used -= each.size
                count -= 1
                if each.is_keyed and not has_expired:
                    log.warning("log removed for room", extra={"sandbox": each.entry.name})
        return to_remove, used, count

    def _remove_leftovers(self) -> None:
        """Remove expired keys and abandoned inputs. This blocks.

        A key outlasts a log that was removed early to save space, so that a replay learns of the
        loss.
        """
        now = time.time()
        for path in self.keys.directory.iterdir() if self._role.shard == 0 else ():
            with contextlib.suppress(OSError):
                if path.stat().st_mtime < now - self._retention_s:
                    holder = None
                    with contextlib.suppress(DSecError):
                        holder = self.keys.read(path)
                    if not (holder and (self._keyed / holder.id).exists()):
                        path.unlink()
        for path in self.inputs.directory.iterdir():
            with contextlib.suppress(OSError):
                if path.name in self.inputs.in_use:
                    os.utime(path)  # so that the other shards leave it too
                elif path.stat().st_mtime < now - _INPUT_LIFE_S:
                    path.unlink()

    def _remove(self, logs: list[os.DirEntry[str]]) -> None:
        for entry in logs:
            os.unlink(entry.path)
            self._open.pop(entry.name, None)
        self._remove_leftovers()

    async def _sweep(self, live: Container[str]) -> None:
        """Remove old logs, correct the count of bytes used, and set when to sweep next."""
        if self.budget.used > self.budget.next_sweep_at > 0:
            self._board.wake_others()
        before = self.budget.by_shard.own
        to_remove, used, count = await run_blocking(self._survey, live)
        await run_blocking(self._remove, to_remove)
        budget = self.budget
        budget.by_shard.own += used - before
        budget.next_sweep_at = max(budget.total * 7 // 8, budget.used + budget.total // 32)
        self._logs_until_sweep = self._most_logs * 9 // 8 - min(count, self._most_logs)

    async def keep_sweeping(self, live: Container[str]) -> None:
        """Sweep for ever, on a timer and when the logs have grown. `live` has the ids to spare."""
        await trio.sleep(1)  # until the steps that were running have been resumed
        while True:
            try:
                await self._sweep(live)
            except (OSError, Unavailable) as error:
                log.error("cannot tidy the logs", extra={"cause": str(error)})
            await trio.sleep(0.1)
            self.budget.sweep_is_due = trio.Event()
            with trio.move_on_after(min(self._retention_s / 4, _LONGEST_SWEEP_INTERVAL_S)):
                await self.budget.sweep_is_due.wait()
