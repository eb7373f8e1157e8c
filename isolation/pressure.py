"""A cgroup's pressure stall information: how long its processes have waited for something."""

from pathlib import Path
from typing import Literal

Resource = Literal["cpu", "io", "memory"]


def some_us(cgroup: Path, resource: Resource) -> int:
    """Return the total microseconds in which at least one of a cgroup's processes waited.

    Raise OSError if the cgroup has gone, or the kernel has no pressure accounting.
    """
    some, _full = (cgroup / f"{resource}.pressure").read_text().splitlines()
    return int(some.rpartition("=")[2])
