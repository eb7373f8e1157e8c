"""The node's trajectories: starting, finding and, in time, removing them."""

import contextlib
import logging
import os
import re
import shutil
import time
import weakref
from collections import deque
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

import trio

from dsec.dsecd.config.node_config import Config
from dsec.dsecd.core.record_file import NO_ID, RecordFile, encode
from dsec.dsecd.trajectories import records
from dsec.dsecd.trajectories.inputs import Inputs
from dsec.dsecd.trajectories.keys import Keys
from dsec.dsecd.trajectories.secrets import Secrets
from dsec.dsecd.trajectories.trajectory import Budget, Trajectory
from libdsec.errors import DSecError, Unavailable, Unsupported
from libdsec.results import SandboxInfo

log = logging.getLogger("dsec.trajectories")

_ID = re.compile("[0-9a-f]{32}")
_BLOCK = 4096
_MOST_LOGS = 500_000
_MOST_RECENT = 256
_LONGEST_REST_S = 600
_INPUT_LIFE_S = 3600


class Trajectories:
    def __init__(self, folder: Path, config: Config, disk_room: Callable[[], float]) -> None:
        self._plain, self._keyed = folder / "logs", folder / "keyed-logs"
        self.keys, self.inputs = Keys(folder / "keys"), Inputs(folder / "inputs", disk_room)
        for each in (folder, self._plain, self._keyed, self.keys.folder, self.inputs.folder):
            each.mkdir(mode=0o700, exist_ok=True)
        total = (
            config.log_total_mb << 20
            if config.log_total_mb
            else shutil.disk_usage(folder).total // 10
        )
        self.budget = Budget(config.log_quota_mb << 20, total, disk_room)
        self.is_on, self.replay_patience_s = config.log_trajectories, config.replay_patience_s
        self._retention_s = config.log_retention_s
        self._most_logs = min(_MOST_LOGS, os.statvfs(folder).f_files // 20 or _MOST_LOGS)
        self._logs_until_sweep = 0
        self._open = weakref.WeakValueDictionary[str, Trajectory]()
        self._recent = deque[Trajectory](maxlen=_MOST_RECENT)  # so a replay reads its log once

    def begin(
        self, info: SandboxInfo, request_id: bytes, arguments: dict[str, Any], secrets: Secrets
    ) -> Trajectory | None:
        """With its first step, the create, begun."""
        if not self.is_on:
            return None
        file = RecordFile(f"{self._keyed if info.key else self._plain}/{info.id}")
        settled = {
            name: getattr(info, name) for name in ("image_digest", "layer_digests", "hostname")
        }
        begin = (
            info.created_at,
            "create",
            secrets.hide(arguments | {"settled": settled}),
            None,
            None,
        )
        head = encode(records.HEAD, NO_ID, {"format": records.FORMAT, "project": info.project})
        trajectory = Trajectory(file, self.budget)
        if not trajectory.append(head + encode(records.BEGIN, request_id, begin)):
            return None
        self.budget.spend(_BLOCK)
        self._logs_until_sweep -= 1
        if self._logs_until_sweep < 0:
            self.budget.is_due.set()
        self._open[info.id] = trajectory
        return trajectory

    def take_in(self, info: SandboxInfo, log: Path) -> None:
        """That of a sandbox which comes from another node. It blocks."""
        self._open.pop(info.id, None)
        path = shutil.copyfile(log, (self._keyed if info.key else self._plain) / info.id)
        self.budget.used += path.stat().st_size

    def find(self, sandbox_id: str) -> Trajectory | None:
        if found := self._open.get(sandbox_id):
            return found
        for folder in (self._keyed, self._plain) if _ID.fullmatch(sandbox_id) else ():
            with contextlib.suppress(OSError, Unavailable):
                file = RecordFile.open(f"{folder}/{sandbox_id}")
                if file.read(0)["format"] > records.FORMAT:
                    raise Unsupported(f"{file.path} was written by a newer release; upgrade DSec")
                found = self._open[sandbox_id] = Trajectory(file, self.budget)
                self._recent.append(found)
                return found
        return None

    def _survey(self, live: Container[str]) -> tuple[list[os.DirEntry[str]], int, int]:
        """It blocks. Gives the logs to remove, and the bytes and the number of the others."""
        ended: list[tuple[bool, float, int, os.DirEntry[str]]] = []
        used = count = 0
        for folder in (self._plain, self._keyed):
            with os.scandir(folder) as entries:
                for entry in entries:
                    size = (info := entry.stat()).st_size + -info.st_size % _BLOCK
                    used, count = used + size, count + 1
                    if entry.name not in live:
                        ended.append((folder is self._keyed, info.st_mtime, size, entry))
        doomed = []
        oldest_kept = time.time() - self._retention_s
        ended.sort(key=lambda each: (each[1] >= oldest_kept, *each[:2]))
        for is_keyed, changed_at, size, entry in ended:
            is_crowded = used > self.budget.total * 3 // 4 or count > self._most_logs
            if changed_at < oldest_kept or is_crowded:
                doomed.append(entry)
                used, count = used - size, count - 1
                if is_keyed and changed_at >= oldest_kept:
                    log.warning("log removed for room", extra={"sandbox": entry.name})
        return doomed, used, count

    def _remove_leftovers(self) -> None:
        """It blocks. A key outlasts a log that went for room, so that a replay is told."""
        now = time.time()
        for path in self.keys.folder.iterdir():
            with contextlib.suppress(OSError):
                if path.stat().st_mtime < now - self._retention_s:
                    holder = None
                    with contextlib.suppress(DSecError):
                        holder = self.keys.read(path)
                    if not (holder and (self._keyed / holder.id).exists()):
                        path.unlink()
        for path in self.inputs.folder.iterdir():
            with contextlib.suppress(OSError):
                is_old = path.stat().st_mtime < now - _INPUT_LIFE_S
                if is_old and path.name not in self.inputs.in_use:
                    path.unlink()

    async def _sweep(self, live: Container[str]) -> None:
        def remove() -> None:
            for entry in doomed:
                os.unlink(entry.path)
                self._open.pop(entry.name, None)
            self._remove_leftovers()

        before = self.budget.used
        doomed, used, count = await trio.to_thread.run_sync(self._survey, live)
        await trio.to_thread.run_sync(remove)
        self.budget.used += used - before
        self.budget.next_sweep_at = max(self.budget.total * 7 // 8, used + self.budget.total // 32)
        self._logs_until_sweep = self._most_logs * 9 // 8 - min(count, self._most_logs)

    async def keep_tidy(self, live: Container[str]) -> None:
        await trio.sleep(1)  # until the steps that were running have been taken up
        while True:
            try:
                await self._sweep(live)
            except (OSError, RuntimeError) as error:
                log.error("cannot tidy the logs", extra={"cause": str(error)})
            await trio.sleep(0.1)
            self.budget.is_due = trio.Event()
            with trio.move_on_after(min(self._retention_s / 4, _LONGEST_REST_S)):
                await self.budget.is_due.wait()
