"""Decides whether outages may have spoilt an outcome. This module reads no clock and no file."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dsec.dsecd.faults.outages import Effect, Outage, Part

LEAST_STALL_S = 1.0
"""A shorter wait is ordinary latency, unless it takes most of the time before a timeout."""


class Wait(NamedTuple):
    """How some work waited for one part of the platform."""

    seconds: float
    """How long it waited while the clock of its timeout ran."""
    moved_on_at: float | None = None
    """When a process first ran again while the wait still lasted, as one does whose own timeout
    has passed. None if the sandbox stood still."""


@dataclass(frozen=True, slots=True)
class Work:
    """A command, a file call, a create or a function call, and how it went.

    It leaves out the exit code, the output and the limits that were hit. An agent chooses those,
    so the decision must not depend on them.
    """

    start: float
    end: float
    has_failed: bool = False
    timed_out: bool = False
    waits: Mapping[Part, Wait] = field(default_factory=dict)
    """The work's wait for each part of the platform, where that was measured."""

    def overlaps(self, outage: Outage) -> bool:
        return outage.start <= self.end and outage.end >= self.start


def _seconds_within(outages: Sequence[Outage], work: Work) -> float:
    """Return how much of the work's time the outages cover, counting no moment twice."""
    total = 0.0
    counted_until = work.start
    for outage in sorted(outages, key=lambda each: each.start):
        total += max(0.0, min(outage.end, work.end) - max(outage.start, counted_until))
        counted_until = max(counted_until, outage.end)
    return total


def _stall_did_harm(outage: Outage, work: Work) -> bool:
    """Say whether a stall may have changed the outcome. It may have, if no wait was measured."""
    wait = work.waits.get(outage.part)
    if wait is None:
        return True
    if wait.moved_on_at is not None and wait.moved_on_at < outage.end:
        return True
    # A read that still waits when the work has ended is a background process's, or was given up.
    # Only a command itself can wait for the daemon.
    if outage.part != "daemon" and work.end < outage.end:
        return True
    return work.timed_out and wait.seconds >= LEAST_STALL_S


def _slowness_did_harm(outages: Sequence[Outage], work: Work, most_stalled_share: float) -> bool:
    """Say whether these outages, which are all of one part, took most of a failed work's time."""
    wait = work.waits.get(outages[0].part)
    if wait is None or not work.has_failed:
        return False
    lost_s = min(wait.seconds, _seconds_within(outages, work))
    if lost_s < LEAST_STALL_S and not work.timed_out:
        return False
    return lost_s > most_stalled_share * (work.end - work.start)


def decide(
    outages: Sequence[Outage],
    work: Work | None,
    *,
    processes_until: float,
    most_stalled_share: float,
) -> list[Outage]:
    """Return the outages that may have harmed a sandbox. With none, its outcome is its own.

    `work` is None when the sandbox is judged between calls. `processes_until` is the last moment
    at which the sandbox had a process, as far as that is known: an outage that began later found
    nothing there to harm, except for the work itself.
    """
    harmful = []
    slow_by_part = defaultdict[Part, list[Outage]](list)
    for outage in outages:
        found_a_process = outage.start <= processes_until
        if work is None or not work.overlaps(outage):
            is_harmful = found_a_process and outage.effect in (Effect.FAILED, Effect.STALLED)
        elif outage.effect is Effect.FAILED:
            is_harmful = True
        elif outage.effect is Effect.STALLED:
            is_harmful = found_a_process and _stall_did_harm(outage, work)
        elif outage.effect is Effect.EXHAUSTED:
            is_harmful = work.has_failed
        else:
            slow_by_part[outage.part].append(outage)
            continue
        if is_harmful:
            harmful.append(outage)
    for slow in slow_by_part.values():
        if work and _slowness_did_harm(slow, work, most_stalled_share):
            harmful += slow
    return harmful
