"""The node's memory as a source of outages."""

import time

from dsec.dsecd.faults.outages import Effect, Outage
from dsec.dsecd.faults.subject import Subject
from dsec.isolation.container_instance import Container
from dsec.memory.cgroup import MemoryCgroup
from dsec.memory.node_memory import NodeMemory

_KILLED = "the node ran out of memory, and one of the sandbox's processes was killed for it"
_NOTICED_WITHIN_S = 1  # the kill comes after the kernel's event


class MemorySource:
    """Says when the node's shortage of memory killed a subject's process, or slowed it down."""

    def __init__(self, memory: NodeMemory, cgroup_version: int) -> None:
        self._memory, self._cgroup_version = memory, cgroup_version

    def outages(self, subject: Subject, since: float, *, saw_a_kill: bool) -> list[Outage]:
        """`saw_a_kill` says that the work being judged has lost a process for lack of memory."""
        now, outages = time.monotonic(), []
        if self._has_lost_a_process(subject, since, now, saw_a_kill):
            outages.append(Outage("memory", _KILLED, since, now))
        if self._memory.short_at >= since:
            cause = "it waited for memory that the node was short of"
            outages.append(Outage("memory", cause, since, now, Effect.SLOW))
        return outages

    def _has_lost_a_process(
        self, subject: Subject, since: float, now: float, saw_a_kill: bool
    ) -> bool:
        instance = subject.instance
        if not saw_a_kill and self._memory.last_ran_out_at < since - _NOTICED_WITHIN_S:
            return False
        before = subject.readings.memory_kills
        kills = MemoryCgroup(instance.cgroup("memory"), self._cgroup_version).kills()
        subject.readings.memory_kills = kills
        if not saw_a_kill:
            return kills > before
        if isinstance(instance, Container) and not instance.has_met_memory_limit():
            return True
        return self._memory.has_run_out(since, now)
