"""Lists the node's rollouts, from their start until the trainer collects them."""

import contextlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

from dsec.dsecd.common.id_index import IdIndex
from dsec.dsecd.rollouts.journal import Journal, Plan
from dsec.dsecd.rollouts.sdk_layer import SdkLayer
from libdsec.errors import InvalidArgument, NotFound, Unavailable

log = logging.getLogger("dsec.rollouts")


class Rollouts:
    """The journals of the rollouts whose ids a shard `owns`, by id and by (project, job, key).

    It loads those that an earlier daemon left, and sets damaged ones aside.
    """

    def __init__(self, directory: Path, quota: int, owns: Callable[[str], bool]) -> None:
        directory.mkdir(mode=0o700, exist_ok=True)
        self._directory = directory
        self._quota = quota
        self._drive: Callable[[Journal], None] = lambda journal: None
        self.by_id: dict[str, Journal] = {}
        self.by_key: dict[tuple[str, str | None, str | None], Journal] = {}
        self._ids = IdIndex()
        self.sdk_layer = SdkLayer()
        for path in directory.glob("?" * 32):
            if not owns(path.name):
                continue
            try:
                self._register(Journal.open(str(path), quota))
            except (Unavailable, OSError) as error:
                damaged = path.rename(path.with_suffix(".damaged"))
                log.error("rollout set aside", extra={"file": damaged, "cause": str(error)})

    def _register(self, journal: Journal) -> None:
        self.by_id[journal.plan.id] = journal
        self._ids.add(journal.plan.id)
        if journal.plan.key:
            self.by_key[journal.plan.project, journal.plan.job, journal.plan.key] = journal

    def run(self, drive: Callable[[Journal], None]) -> None:
        """Call `drive` for each unfinished rollout, and for each new one from now on.

        `drive` starts the task that sees a rollout to its end.
        """
        self._drive = drive
        for journal in self.by_id.values():
            if not journal.has_ended:
                drive(journal)

    def start(self, plan: Plan) -> Journal:
        journal = Journal.start(f"{self._directory}/{plan.id}", plan, self._quota)
        self._register(journal)
        self._drive(journal)
        return journal

    def starting_with(self, prefix: str) -> list[Journal]:
        return [self.by_id[each] for each in self._ids.starting_with(prefix)] if prefix else []

    def find(self, prefix: str) -> Journal:
        """Return the one rollout whose id starts with `prefix`."""
        if journal := self.by_id.get(prefix):
            return journal
        found = self.starting_with(prefix)
        if not found:
            raise NotFound(f"there is no rollout {prefix[:64]!r}, or it has been collected")
        if len(found) > 1:
            raise InvalidArgument(f"several rollouts' ids start with {prefix!r}; give more of it")
        return found[0]

    def remove(self, journal: Journal) -> None:
        if self.by_id.pop(journal.plan.id, None):
            self._ids.remove(journal.plan.id)
            self.by_key.pop((journal.plan.project, journal.plan.job, journal.plan.key), None)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(journal.file.path)
