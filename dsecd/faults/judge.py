"""Applies the decision: gathers outages, records the harmful ones, and raises them to callers."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Sequence

import trio

from dsec.dsecd.core.call import Call
from dsec.dsecd.faults import record, stopped_aether
from dsec.dsecd.faults.cpu import CpuSource
from dsec.dsecd.faults.daemon import DaemonSource
from dsec.dsecd.faults.decision import Wait, Work, decide
from dsec.dsecd.faults.disk import DiskSource
from dsec.dsecd.faults.evidence import Evidence
from dsec.dsecd.faults.host_tables import HostTableSource
from dsec.dsecd.faults.layers import LayerSource
from dsec.dsecd.faults.memory import MemorySource
from dsec.dsecd.faults.network import NetworkSource
from dsec.dsecd.faults.outages import Effect, Outage
from dsec.dsecd.faults.pids import PidsSource
from dsec.dsecd.faults.subject import Subject
from dsec.dsecd.host.host import Host
from dsec.dsecd.network.network import Network
from dsec.dsecd.sandboxes.fault_record import to_epoch
from dsec.dsecd.sandboxes.registry import Registry
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.backend import Ending
from dsec.lazyfs.stacks import Stack
from libdsec.errors import DSecError, SandboxEnded, Unavailable
from libdsec.results import Result

log = logging.getLogger("dsec.faults")

_POLL_INTERVAL_S = 0.25
_QUERY_TIMEOUT_S = 5
_EPSILON_S = 1e-6
_RECENT_CHECK_S = 0.01


class Judge:
    """Decides whether the platform has spoilt an outcome. A node has one.

    Operations call it before and after their work, and so do creates and function calls. While
    nothing is wrong, a check asks no other process, and does not yield to other tasks.
    """

    def __init__(
        self,
        *,
        host: Host,
        sandboxes: Registry,
        network: Network,
        most_stalled_share: float,
    ) -> None:
        self._records = sandboxes.records
        self._sandboxes = sandboxes.by_id
        self._most_stalled_share = most_stalled_share
        self._layers = LayerSource(host.images.layers.server_client)
        self._network = NetworkSource(network)
        self._disk = DiskSource(host.disk)
        self._memory = MemorySource(host.memory)
        self._pids = PidsSource(host.cgroups.root("pids"))
        self._cpu = CpuSource(host.cgroups)
        self._host_tables = HostTableSource()
        self._daemon = DaemonSource()

    async def run(self) -> None:
        """Poll the parts of the platform that do not report their own failures."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stopped_aether.watch, self._sandboxes, self._record)
            while True:
                self._daemon.poll()
                with contextlib.suppress(OSError):  # as when the daemon is out of descriptors
                    self._pids.poll()
                    self._host_tables.poll()
                await trio.sleep(_POLL_INTERVAL_S)

    async def report_earlier_fault(self, sandbox: Sandbox, call: Call) -> None:
        """Raise Unavailable for a fault that no call has raised yet. Call this before the work."""
        # A fault since so recent a check is left to the one that follows the work.
        if time.monotonic() - sandbox.faults.checked_until > _RECENT_CHECK_S:
            await self.cause_of_fault(sandbox)
        if cause := sandbox.faults.unreported:
            raise self._reported(sandbox, call, f"since the last call, {cause}", None)

    async def check(
        self,
        sandbox: Sandbox,
        call: Call | None,
        evidence: Evidence,
        result: Callable[[], Result | None] = lambda: None,
    ) -> None:
        """Raise Unavailable if a fault has touched the finished work, or is still unreported."""
        cause = await self.cause_of_fault(sandbox, evidence)
        if call:
            call.is_judged = True
        if cause := cause or sandbox.faults.unreported:
            raise self._reported(sandbox, call, cause, result())

    def note_failed_call(self, sandbox: Sandbox, call: Call, error: Unavailable) -> Unavailable:
        """Record that the node itself could not do a call's work, and return the error to raise."""
        cause = str(error)
        if sandbox.faults.unreported != cause:
            now = time.monotonic()
            self._record(sandbox, [Outage("daemon", cause, now, now)])
        return self._reported(sandbox, call, cause, error.result)

    def note_left_frozen(self, sandbox: Sandbox) -> None:
        """Record that an adopted sandbox has been frozen since the last daemon died."""
        self._daemon.note_left_frozen(sandbox.info.id)

    async def cause_of_fault(
        self, sandbox: Sandbox, evidence: Evidence | None = None
    ) -> str | None:
        """Bring a sandbox's record up to date, and say what fault has touched the work, if any.

        Raises the sandbox's ending error if it turns out to have ended by its own doing.
        """
        faults = sandbox.faults
        began = time.monotonic()
        work = evidence.work if evidence else None
        judged_until = faults.checked_until
        since = min(judged_until, max(work.start, faults.created_at)) if work else judged_until
        found = await self._outages_of_sandbox(sandbox, since, evidence)
        if not found:
            faults.checked_until = max(faults.checked_until, began)
            return _recorded_during(sandbox, work)
        outages = [
            dataclasses.replace(each, start=max(each.start, since))
            for each in found
            if each.end >= judged_until or (work and work.overlaps(each))
        ]
        harmful = self._decide(outages, work, processes_until=math.inf)
        if harmful:
            harmful = self._decide(harmful, work, await _processes_until(sandbox))
        newest = max([began, *(each.end + _EPSILON_S for each in outages)])
        faults.checked_until = max(faults.checked_until, newest)
        if harmful or any(each.effect in (Effect.FAILED, Effect.STALLED) for each in outages):
            self._record(sandbox, harmful)
        during = [each for each in harmful if work and work.overlaps(each)]
        return during[0].cause if during else _recorded_during(sandbox, work)

    async def update(self, sandbox: Sandbox) -> None:
        """Bring a sandbox's record up to date. It raises nothing, even if the sandbox has ended."""
        with contextlib.suppress(DSecError):
            await self.cause_of_fault(sandbox)

    async def excuse_crash(self, sandbox: Sandbox, ending: Ending) -> str | None:
        """Return the cause of a fault that may explain why a guest has crashed or hung, if any."""
        now = time.monotonic()
        start = max(now - ending.noticed_within_s, sandbox.faults.created_at)
        has_hung = ending.has_hung
        # A wait can make a guest seem to hang, but cannot crash it.
        wait = Wait(now - start if has_hung else 0)
        work = Work(
            start,
            now,
            has_failed=True,
            timed_out=has_hung,
            waits={"store": wait, "layer_server": wait},
        )
        with contextlib.suppress(SandboxEnded):  # it has filled the disk itself
            return await self.cause_of_fault(sandbox, Evidence(work))
        return None

    async def check_function_call(
        self,
        executor: Subject,
        evidence: Evidence,
        result: Callable[[], Result | None] = lambda: None,
    ) -> None:
        """Raise Unavailable if a fault has touched a call, or the start of an executor."""
        outages = await self._outages_of_subject(executor, None, evidence.work.start, evidence)
        if harmful := self._harmful_during(outages, evidence.work):
            raise Unavailable(harmful[0].cause, result())

    async def check_failed_launch(self, stack: Stack, began: float) -> None:
        """Raise Unavailable if its layers may be why a sandbox could not be started."""
        outages = await self._layers.outages_of_stack(stack, began)
        if harmful := self._harmful_during(outages, Work(began, time.monotonic(), has_failed=True)):
            raise Unavailable(harmful[0].cause)

    def _harmful_during(self, outages: list[Outage], work: Work) -> list[Outage]:
        """Return the outages that may have harmed work which has no sandbox, and so no record."""
        return self._decide([*filter(work.overlaps, outages)], work, processes_until=math.inf)

    def _decide(
        self, outages: list[Outage], work: Work | None, processes_until: float
    ) -> list[Outage]:
        return decide(
            outages,
            work,
            processes_until=processes_until,
            most_stalled_share=self._most_stalled_share,
        )

    async def _outages_of_subject(
        self, subject: Subject, origin: Sandbox | None, since: float, evidence: Evidence | None
    ) -> list[Outage]:
        outages = await self._layers.outages(subject, since)
        outages += self._memory.outages(subject, since, evidence)
        outages += self._pids.outages(subject, origin, since)
        if evidence:
            outages += evidence.outages
        if evidence and evidence.was_starved:
            outages += await self._cpu.outages(subject.qos, evidence.work)
        return outages

    async def _outages_of_sandbox(
        self, sandbox: Sandbox, since: float, evidence: Evidence | None
    ) -> list[Outage]:
        work = evidence.work if evidence else None
        # An agent must not earn its grader a retry by holding what the two share.
        origin = self._sandboxes.get(sandbox.info.graded or sandbox.info.parent or "")
        outages = await self._outages_of_subject(sandbox, origin, since, evidence)
        outages += await self._network.outages(sandbox, since)
        outages += await self._disk.outages(sandbox, since)
        outages += self._daemon.outages(sandbox.info.id, since, work)
        if work and work.has_failed:
            outages += self._host_tables.outages(sandbox, origin, work.start)
        return outages

    def _record(self, sandbox: Sandbox, harmful: Sequence[Outage]) -> None:
        """Add harmful outages to the sandbox's record, and save it.

        It is saved even if there are none, so that a later daemon does not judge harmless outages
        again.
        """
        if harmful:
            faults = record.with_outages(sandbox.info.platform_faults, harmful)
            sandbox.info = dataclasses.replace(sandbox.info, platform_faults=faults)
            sandbox.faults.unreported = sandbox.faults.unreported or harmful[0].cause
            details = {"sandbox": sandbox.info.id, "cause": harmful[0].cause}
            log.warning("a platform fault touched a sandbox", extra=details)
        self._save(sandbox)

    def _save(self, sandbox: Sandbox) -> None:
        sandbox.setup = dataclasses.replace(sandbox.setup, faults=sandbox.faults.to_stored())
        self._records.update_soon(sandbox.info, sandbox.setup)

    def _reported(
        self, sandbox: Sandbox, call: Call | None, cause: str, result: Result | None
    ) -> Unavailable:
        """Return the error to raise. The fault counts as reported only if the caller gets it."""
        if sandbox.info.fault == "platform":
            sandbox.aether.check()  # if the sandbox is lost, that error takes precedence
        faults = sandbox.faults
        unreported = faults.unreported
        faults.unreported = None

        def finish(delivered: bool) -> None:
            if not delivered:
                faults.unreported = faults.unreported or unreported
            self._save(sandbox)

        if call:
            call.on_finalize.append(finish)
        return Unavailable(cause, result)


def _recorded_during(sandbox: Sandbox, work: Work | None) -> str | None:
    """Return the cause of a fault that touched the work, and that another call has found."""
    if work is None or not sandbox.info.platform_faults:
        return None
    start, end = to_epoch(work.start), to_epoch(work.end)
    faults = sandbox.info.platform_faults
    return next((x.cause for x in faults if x.first_at <= end and x.last_at >= start), None)


async def _processes_until(sandbox: Sandbox) -> float:
    """Return the last moment at which the sandbox had a process, or infinity if that is unknown."""
    if sandbox.instance.is_aether_trusted:
        with contextlib.suppress(DSecError), trio.move_on_after(_QUERY_TIMEOUT_S):
            return await sandbox.aether.processes_until()
    return math.inf
