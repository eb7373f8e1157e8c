"""What the sources of outages need to know of a sandbox, or of a lane that runs function calls."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from dsec.lazyfs.stacks import Stack


@dataclass(slots=True)
class Readings:
    """The kernel's counters for one subject, as they stood when they were last read.

    They are read only once something has gone wrong, so a rise may be older than the outage.
    """

    io_waited_us: int = 0
    refused_forks: int = 0


class Confined(Protocol):
    """A set of processes with cgroups of its own."""

    def cgroup(self, controller: str) -> Path: ...


class Subject(Protocol):
    """A sandbox or a lane."""

    @property
    def stack(self) -> Stack: ...

    @property
    def instance(self) -> Confined: ...

    @property
    def readings(self) -> Readings: ...

    @property
    def qos(self) -> str: ...
