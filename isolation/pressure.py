"""A cgroup's pressure stall information: how long its processes have waited for something."""

from pathlib import Path
from typing import Literal

from libdsec.errors import Unsupported

Resource = Literal["cpu", "io", "memory"]


def check_available() -> None:
    """Raise if the kernel keeps no such figures, by which a node knows its own stalls."""
    try:
        Path("/proc/pressure/cpu").read_bytes()
    except OSError:
        raise Unsupported(
            "this kernel's pressure accounting is off, so a node could not tell its own stalls "
            "from a program's slowness: add psi=1 to the kernel's command line, and reboot"
        ) from None


def some_us(cgroup: Path, resource: Resource) -> int:
    """Return the total microseconds in which at least one of a cgroup's processes waited.

    Raise OSError if the cgroup has gone, or the kernel has no pressure accounting.
    """
    some, _full = (cgroup / f"{resource}.pressure").read_text().splitlines()
    return int(some.rpartition("=")[2])
