"""What the sources of outages need to know of a sandbox, or of a function call's executor."""

from pathlib import Path
from typing import Protocol

from dsec.dsecd.sandboxes.fault_record import Readings
from dsec.lazyfs.stacks import Stack


class Confined(Protocol):
    """A set of processes with cgroups of its own. `Instance` describes these members."""

    @property
    def is_aether_trusted(self) -> bool: ...

    @property
    def hold_stops_timeouts(self) -> bool: ...

    def cgroup(self, controller: str) -> Path: ...


class Subject(Protocol):
    """A sandbox or an executor, as the sources of outages see it."""

    @property
    def stack(self) -> Stack: ...

    @property
    def instance(self) -> Confined: ...

    @property
    def readings(self) -> Readings: ...

    @property
    def qos(self) -> str: ...
