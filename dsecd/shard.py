"""What the node as a whole asks of each of its shards."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Self

import trio

from dsec.dsecd.common.tasks import for_each
from dsec.dsecd.core.usage import Headroom
from dsec.dsecd.faults.judge import Judge
from dsec.dsecd.fncalls.functions import Functions
from dsec.dsecd.host.host import Host
from dsec.dsecd.host.metrics import Counts
from dsec.dsecd.lifecycle.manager import Manager
from dsec.dsecd.network.network import Network
from dsec.dsecd.outcomes.index import Category
from dsec.dsecd.outcomes.outcomes import Outcomes, Selection
from dsec.dsecd.rollouts.registry import Rollouts
from dsec.dsecd.sandboxes.registry import Registry
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.ready_made import ReadyMade
from libdsec.results import Paused, RolloutInfo, SandboxInfo
from libdsec.summaries import SandboxSummary

_FINISH_WAIT_S = 5
_UPDATES_AT_ONCE = 64


@dataclass(frozen=True, kw_only=True)
class Report:
    """How much one shard has of each thing, or the sum of several shards' reports."""

    pids: tuple[int, ...] = ()
    sandboxes: int = 0
    paused: int = 0
    linked: int = 0
    creating: int = 0
    """Creates in all. Of these, some are `waiting` for room and some are `launching`."""
    waiting: int = 0
    launching: int = 0
    cleaning: int = 0
    preparing: int = 0
    rollouts: int = 0
    calls_waiting: int = 0
    executors: int = 0
    reclaimed_bytes: int = 0

    @classmethod
    def total(cls, reports: Iterable[Self]) -> Self:
        sums = {field.name: field.default for field in fields(cls)}
        for report in reports:
            for name, value in vars(report).items():
                sums[name] += value
        return cls(**sums)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Status:
    """What coordinators have to know of one shard."""

    report: Report
    usage: dict[str, list[float]]
    """This is as `ProjectUsage.report` returns it."""
    warm: list[str]


@dataclass(frozen=True, kw_only=True)
class Shard:
    """Answers for one shard's sandboxes together. The supervisor calls this through a proxy.

    So each method must be safe to repeat, as `RenewedLink` says. Where a project may be None, that
    stands for all projects.
    """

    host: Host
    sandboxes: Registry
    manager: Manager
    judge: Judge
    network: Network
    rollouts: Rollouts
    functions: Functions
    ready_made: ReadyMade
    outcomes: Outcomes

    # Figures.

    async def report(self) -> Report:
        return Report(
            pids=(os.getpid(),),
            sandboxes=len(self.sandboxes.by_id),
            paused=len(self.sandboxes.paused),
            linked=len(self.network.linked),
            creating=len(self.manager.creating),
            waiting=self.host.admission.waiting,
            launching=self.host.admission.launching,
            cleaning=self.manager.cleaner.pending,
            preparing=int(self.ready_made.is_busy),
            rollouts=len(self.rollouts.by_id),
            calls_waiting=self.functions.slots.waiting,
            executors=len(self.functions.pools.executors),
            reclaimed_bytes=self.host.memory.reclaimed,
        )

    async def status(self, headroom: dict[str, list[float] | None]) -> Status:
        """Note the projects' headroom, as a coordinator has sent it, and return the status."""
        for project, amounts in headroom.items():
            self.host.usage.headroom[project] = Headroom.from_wire(amounts)
        return Status(await self.report(), self.host.usage.report(), [*self.host.images.warm])

    async def take_counts(self) -> Counts:
        return self.host.metrics.take()

    # Listings and searches.

    async def live_infos(self, project: str | None, job: str | None) -> list[SandboxInfo]:
        """Return the sandboxes that are here, of one job or of all."""
        if project is not None and job is not None:
            return [each.info for each in self.sandboxes.of_job(project, job)]
        infos = (each.info for each in self.sandboxes.by_id.values())
        return [x for x in infos if project in (None, x.project) and job in (None, x.job)]

    async def ended_after(self, sandbox_id: str) -> list[SandboxInfo]:
        return self.sandboxes.ended_after(sandbox_id)

    async def _wait_for_the_ended(self) -> None:
        """Let the sandboxes that have just ended get their last events, unless that takes long."""
        with trio.move_on_after(_FINISH_WAIT_S):
            for each in [*self.manager.events.unfinished]:
                await self.manager.wait_until_finished(each)

    async def job_categories(
        self, project: str | None, job: str | None, max_ids: int
    ) -> list[Category]:
        await self._wait_for_the_ended()
        return await self.outcomes.categories(project, job, max_ids)

    async def summaries(self, wanted: Selection) -> list[SandboxSummary]:
        await self._wait_for_the_ended()
        return await self.outcomes.select(wanted)

    async def rollout_infos(self, project: str | None) -> list[RolloutInfo]:
        journals = self.rollouts.by_id.values()
        return [each.info() for each in journals if project in (None, each.plan.project)]

    async def matches(
        self, prefix: str, project: str | None, is_rollout: bool
    ) -> list[tuple[str, bool]]:
        """Return up to two ids with that prefix, each with whether it is still there."""
        if is_rollout:
            plans = (each.plan for each in self.rollouts.starting_with(prefix))
            return [(plan.id, True) for plan in plans if project in (None, plan.project)][:2]
        ids = self.sandboxes.ids(prefix, project)[:2]
        return [(each, each in self.sandboxes.by_id) for each in ids]

    async def has_group(self, project: str, job: str | None, group: str) -> bool:
        return self.sandboxes.has_group(project, job, group)

    async def movable(self) -> list[str]:
        """Return the ids of the sandboxes that could move to another node."""
        return [each.info.id for each in self.sandboxes.paused if self.manager.can_move(each)]

    async def local_layers(self) -> set[str]:
        return self.host.images.layers.local.names_in_use

    # Changes.

    def _of_job(self, project: str, job: str) -> list[Sandbox]:
        return [x for x in self.sandboxes.of_job(project, job) if x.info.state != "ended"]

    async def pause_job(self, project: str, job: str) -> Paused:
        return await self.manager.pauser.pause(self._of_job(project, job))

    async def resume_job(self, project: str, job: str) -> int:
        return await self.manager.pauser.resume(self._of_job(project, job))

    async def stop_job(self, project: str, job: str) -> int:
        sandboxes = self._of_job(project, job)
        await for_each(sandboxes, self.judge.update, _UPDATES_AT_ONCE)
        for each in sandboxes:
            each.end("stopped", "caller")
        for each in sandboxes:
            await each.gone.wait()
        return len(sandboxes)

    async def abandon_create(self, request_id: bytes) -> None:
        self.manager.abandon(request_id, None)

    async def drop_unused_stacks(self) -> None:
        await self.host.images.layers.stacks.drop_unused()

    async def clear_ready_made(self) -> None:
        await self.ready_made.clear()

    async def end_all(self) -> None:
        """End and remove every sandbox, and all that was made ahead. Have creates refused first."""
        await self.manager.end_all()
        await self.ready_made.clear()

    # Stopping.

    async def has_sandboxes(self) -> bool:
        return bool(self.sandboxes.by_id or self.manager.creating)

    async def close_if_empty(self) -> bool:
        """Hold all new work for the next daemon and return True, unless there are sandboxes."""
        self.host.admission.closing = not await self.has_sandboxes()
        return self.host.admission.closing

    async def stop(self) -> None:
        """End all that the shard runs."""
        self.host.admission.closing = True
        await self.end_all()
        await self.functions.pools.close()
        self.network.close()
        if not self.host.role.is_supervisor:
            await self.host.images.layers.close()
