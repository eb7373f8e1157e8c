"""The node's memory as a source of outages."""

import math
import time

from dsec.dsecd.faults.decision import Work
from dsec.dsecd.faults.evidence import Evidence
from dsec.dsecd.faults.outages import Effect, Outage
from dsec.dsecd.faults.subject import Subject
from dsec.memory.node_memory import NodeMemory
from dsec.memory.tenants import Hold, Tenant

_KILLED = "the node ran out of memory, and one of the sandbox's processes was killed for it"
_REFUSED = "the node ran out of memory, and the command could not start"
_WAITED = "it waited for memory that the node was short of"
_LEAST_HOLD_S = 2
"""A shorter hold is ordinary latency, unless the clock of a timeout ran meanwhile."""


class MemorySource:
    """Says when a shortage of memory outside a subject killed its process, or kept it waiting.

    While nothing has happened, a check costs at most one read of a counter.
    """

    def __init__(self, memory: NodeMemory) -> None:
        self._memory = memory

    def outages(self, subject: Subject, since: float, evidence: Evidence | None) -> list[Outage]:
        tenant = self._memory.tenants.by_occupant.get(subject.instance)
        if tenant is None:  # it has ended, and has been judged for the last time
            return []
        work = evidence.work if evidence else None
        may_be_slowed = work is not None and work.has_failed and self._memory.short_at >= since
        # What a guest's aether says of kills is about the guest's own memory.
        saw_a_kill = bool(evidence and evidence.saw_a_kill)
        saw_a_kill &= subject.instance.is_aether_trusted
        is_suspect = saw_a_kill or may_be_slowed
        if evidence and evidence.rules_out_kills and tenant.is_accounted_for and not is_suspect:
            tenant.note_no_kills_until(evidence.work.end)
        else:
            tenant.update_kills(self._memory.kill_counter.read(), force=is_suspect)

        if not (is_suspect or tenant.holds or tenant.losses()):
            return []
        outages = [
            Outage("memory", _KILLED, start, end) for start, end in tenant.losses() if end >= since
        ]
        if evidence and saw_a_kill and not outages:
            outages += _losses_that_were_not_counted(tenant, evidence)
        if tenant.holds:
            outages += _holds(subject, tenant, since, work)
        if may_be_slowed and tenant.ledger.reached_limit_at < since:
            outages += self._shortages_by_others(tenant, since)
        return outages

    def _shortages_by_others(self, tenant: Tenant, since: float) -> list[Outage]:
        """Return the shortages that the node would have had even without this tenant's memory."""
        return [
            Outage("memory", _WAITED, each.start, each.end, Effect.SLOW)
            for each in [*self._memory.shortages]
            if each.end >= since and each.missing > tenant.largest_footprint
        ]


def _losses_that_were_not_counted(tenant: Tenant, evidence: Evidence) -> list[Outage]:
    """Return an outage for a refusal of memory or a kill that no counter shows.

    That is a command that could not start, or on cgroup v1 a kill in a command's cgroup that has
    since gone. Nothing shows at which limit those happened, so they count only if the tenant has
    never met its own.
    """
    work = evidence.work
    if tenant.ledger.reached_limit_at > -math.inf:
        return []
    if evidence.could_not_start:
        return [Outage("memory", _REFUSED, work.start, work.end)]
    # A session's result also counts kills between its commands, which have been reported.
    return [] if tenant.losses() else [Outage("memory", _KILLED, work.start, work.end)]


def _seconds_of(holds: list[Hold], now: float) -> float:
    return sum((each.end or now) - each.start for each in holds)


def _holds(subject: Subject, tenant: Tenant, since: float, work: Work | None) -> list[Outage]:
    """Return the outages from holds, in which the node made the tenant wait for memory.

    A hold does not stop a program's own timers, so a long one may be why the program failed. It
    explains nothing if the tenant went on to be killed at its own limit. Otherwise a memory bomb
    would earn a retry whenever it had to wait.
    """
    now = time.monotonic()
    outages = []
    holds = [each for each in tenant.holds if each.start > tenant.ledger.own_kill_at]

    # Nobody sees background work fail, so its holds count once it is clear that it was no bomb.
    ended = [x for x in holds if not x.is_in_a_call and (x.growth_ended_at or -math.inf) >= since]
    if _seconds_of(ended, now) >= _LEAST_HOLD_S:
        outages += [Outage("memory", _WAITED, x.start, x.growth_ended_at or now) for x in ended]

    if work is None or not work.has_failed:
        return outages
    during = [each for each in holds if each.start <= work.end and (each.end or now) >= work.start]
    if work.timed_out:
        did_harm = not subject.instance.hold_stops_timeouts
    else:
        did_harm = _seconds_of(during, now) >= _LEAST_HOLD_S
    if did_harm:
        outages += [
            Outage("memory", _WAITED, x.start, x.end or now, Effect.EXHAUSTED) for x in during
        ]
    return outages
