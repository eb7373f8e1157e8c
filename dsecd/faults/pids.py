"""Limits on processes that a sandbox shares with others, as a source of outages.

The kernel refuses a fork at the `pids.max` of any cgroup above the sandbox's: the node's own, or
one that systemd or a pod has set around it.
"""

import contextlib
import math
import os
import time
from pathlib import Path

from dsec.dsecd.faults.outages import Outage
from dsec.dsecd.faults.subject import Subject

_CAUSE = "the node ran out of process ids"


def _number(text: bytes) -> float:
    """Parse a cgroup file that ends with a number, or with "max" for no limit."""
    word = text.split()[-1]
    return math.inf if word == b"max" else int(word)


def _read(file: Path) -> float:
    return _number(file.read_bytes())


def _peak_file(directory: Path) -> Path:
    """Return the file with a cgroup's peak number of processes.

    Before Linux 6.1 the kernel keeps no peak, and the present count has to do.
    """
    return (
        directory / "pids.peak"
        if (directory / "pids.peak").exists()
        else directory / "pids.current"
    )


class _SharedLimit:
    """One cgroup above the sandboxes. Each call reads its files, so they are never closed."""

    def __init__(self, directory: Path) -> None:
        def keep_open(file: Path) -> int:
            return os.open(file, os.O_RDONLY)

        self._max = keep_open(directory / "pids.max")
        self._peak = keep_open(_peak_file(directory))
        # From Linux 6.11, cgroup v2 counts a refusal where the limit is, and not where the fork
        # was, unless it is mounted with `pids_localevents`.
        local = directory / "pids.events.local"
        counts_here = local.exists() and "pids_localevents" not in Path("/proc/mounts").read_text()
        self._events = keep_open(local) if counts_here else None
        self._refusals = self._count_refusals()
        self.last_refusal_at = -math.inf

    def _count_refusals(self) -> float:
        return 0 if self._events is None else _number(os.pread(self._events, 64, 0))

    def size_if_reached(self) -> float | None:
        """Return the cgroup's limit if its processes have ever reached it, and otherwise None."""
        limit = os.pread(self._max, 64, 0)
        if limit == b"max\n" or int(os.pread(self._peak, 64, 0)) < int(limit):
            return None
        return int(limit)

    def poll(self) -> None:
        """Note whether it has refused a fork, on kernels that do not say whose."""
        if (refusals := self._count_refusals()) > self._refusals:
            self._refusals = refusals
            self.last_refusal_at = time.monotonic()


class PidsSource:
    """Says when a subject could not fork because others held the processes that it shares."""

    def __init__(self, node_cgroup: Path) -> None:
        directories = (node_cgroup, *node_cgroup.parents)
        self._limits = [_SharedLimit(each) for each in directories if (each / "pids.max").exists()]

    def poll(self) -> None:
        """Note new refusals. Call this regularly, so that one is not taken for a later one."""
        for limit in self._limits:
            limit.poll()

    def outages(self, subject: Subject, origin: Subject | None, since: float) -> list[Outage]:
        """Return an outage if the subject was refused a fork through no fault of its own.

        `origin` is the sandbox that this one grades, or was forked from.
        """
        reached = {each: size for each in self._limits if (size := each.size_if_reached())}
        if not reached:
            return []
        try:
            was_refused = self._was_refused(subject, since, reached)
        except OSError:  # its cgroup has gone
            return []
        if was_refused and origin:
            with contextlib.suppress(OSError):  # An origin that has just gone holds no processes.
                held = _read(origin.instance.cgroup("pids") / "pids.current")
                was_refused = held < min(reached.values()) / 2
        return [Outage("pids", _CAUSE, since, time.monotonic())] if was_refused else []

    def _was_refused(
        self, subject: Subject, since: float, reached: dict[_SharedLimit, float]
    ) -> bool:
        directory = subject.instance.cgroup("pids")
        readings = subject.readings
        before = readings.refused_forks
        readings.refused_forks = int(_read(directory / "pids.events"))
        self.poll()
        someone_was_refused = any(each.last_refusal_at >= since for each in reached)
        if readings.refused_forks == before and not someone_was_refused:
            return False
        # One that has met its own limit, or has taken half of the shared one, did this itself.
        own_share = min(_read(directory / "pids.max"), min(reached.values()) / 2)
        return _read(_peak_file(directory)) < own_share
