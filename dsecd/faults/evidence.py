"""The evidence on a piece of work, which callers hand to the judge.

This module turns what aether or an executor reports of a command into the decision's terms. They
measure a command's waits, and so they are also the source of aether's own outages.
"""

import contextlib
import errno
import functools
import math
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from dsec.dsecd._native import lib
from dsec.dsecd.faults import cpu
from dsec.dsecd.faults.decision import LEAST_STALL_S, Wait, Work
from dsec.dsecd.faults.outages import Effect, Outage, Part
from dsec.isolation import pressure
from dsec.isolation.aether_frames import Done, Waits
from dsec.isolation.executor import Report


class Evidence(NamedTuple):
    """Some work, and what only its own measurements show."""

    work: Work
    outages: Sequence[Outage] = ()
    saw_a_kill: bool = False
    """Whether one of its processes was killed for lack of memory, at whichever limit."""
    could_not_start: bool = False
    """Whether it was instead refused the memory to start. `saw_a_kill` is then true as well."""
    was_starved: bool = False
    """Whether it was ended before it had had its time, because it got almost no CPU."""
    rules_out_kills: bool = False
    """Whether aether knew at its end that no process of the sandbox had been killed for memory."""


def _seconds(nanoseconds: int) -> float:
    return nanoseconds / 1e9


def _moment(nanoseconds: int) -> float | None:
    return _seconds(nanoseconds) if nanoseconds else None


def of_work_since(start: float, *, has_failed: bool = False, timed_out: bool = False) -> Evidence:
    """Return the evidence on work that ends now, and whose waits nobody has measured."""
    return Evidence(Work(start, time.monotonic(), has_failed, timed_out))


def of_start_out_of_time(start: float, cgroup: Path) -> Evidence:
    """Return the evidence on a create whose health check has not passed by its deadline.

    That deadline goes by the wall clock, so the sandbox may have spent the time waiting for a CPU.
    `cgroup` is the sandbox's own, in the v2 hierarchy.
    """
    now = time.monotonic()
    waited_s = 0.0
    with contextlib.suppress(OSError):  # it may be gone by now
        waited_s = pressure.some_us(cgroup, "cpu") / 1e6
    work = Work(start, now, has_failed=True, timed_out=True, waits={"cpu": Wait(waited_s)})
    return Evidence(work, was_starved=waited_s >= LEAST_STALL_S)


def of_file_call(done: Done) -> Evidence:
    """Return the evidence on a file call, from aether's report of its end."""
    start, end = _seconds(done.asked_ns), _seconds(done.finished_ns)
    return Evidence(Work(start, end, has_failed=bool(done.failure)))


@functools.lru_cache(
    maxsize=1
)  # They are all zero for a command that ends before its first sample.
def _waits(cpu_ns: int, memory_ns: int, measured: Waits | None) -> Mapping[Part, Wait]:
    waits: dict[Part, Wait] = {
        "cpu": Wait(_seconds(cpu_ns)),
        "memory": Wait(_seconds(memory_ns)),
        "upstream": Wait(math.inf),  # its outages cover only what this sandbox waited for
    }
    if measured is not None:
        for_io = Wait(_seconds(measured.io_ns), _moment(measured.io_moved_on_at_ns))
        waits["store"] = waits["layer_server"] = for_io
        waits["daemon"] = Wait(
            _seconds(measured.daemon_ns), _moment(measured.daemon_moved_on_at_ns)
        )
    return waits


def of_command(done: Done, *, has_failed: bool, timed_out: bool) -> Evidence:
    """Return the evidence on a command, from aether's report of its end."""
    start, end = _seconds(done.asked_ns), _seconds(done.finished_ns)
    measured = done.waits
    waits = _waits(done.stalled_ns, done.memory_stalled_ns, measured)
    work = Work(start, end, has_failed, timed_out, waits)

    outages = []
    if timed_out and measured is None:  # an aether of the first release never stops the clock
        outages.append(Outage("cpu", cpu.STARVED, start, end, Effect.SLOW))
    if done.failure == lib.FAILURE_PLATFORM and done.errno != errno.ENOMEM:
        cause = f"the node could not start the work: {os.strerror(done.errno)}"
        outages.append(Outage("aether", cause, start, end))
    if measured is not None and _seconds(measured.aether_stalled_ns) >= LEAST_STALL_S:
        outages.append(Outage("aether", "its aether stalled during the command", start, end))
    could_not_start = done.failure == lib.FAILURE_PLATFORM and done.errno == errno.ENOMEM
    return Evidence(
        work,
        outages,
        saw_a_kill=bool(done.oom_kills) or could_not_start,
        could_not_start=could_not_start,
        was_starved=timed_out and measured is not None and bool(measured.was_starved),
        rules_out_kills=measured is not None and bool(measured.rules_out_kills),
    )


def of_function_call(report: Report, *, has_failed: bool, timed_out: bool) -> Evidence:
    """Return the evidence on a function call, from its executor's report.

    A call can simply run again, so nothing is measured of whether it stood still.
    """
    start = _seconds(report.started_ns)
    seconds = _seconds(report.duration_ns)
    off_cpu_s = max(0.0, seconds - _seconds(report.cpu_ns))
    waits: dict[Part, Wait] = {
        "cpu": Wait(_seconds(report.stalled_ns)),
        "memory": Wait(_seconds(report.memory_stalled_ns)),
        "store": Wait(min(off_cpu_s, _seconds(report.io_stalled_ns)), moved_on_at=start),
    }
    work = Work(start, start + seconds, has_failed, timed_out, waits)
    return Evidence(work, saw_a_kill=bool(report.oom_kills), was_starved=bool(report.was_starved))
