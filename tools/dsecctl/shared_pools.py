"""The host-wide pools that all sandboxes draw on, such as process ids, by their sysctl names."""

from collections.abc import Mapping
from pathlib import Path

_NEEDED_BY_A_SANDBOX = {"kernel.pid_max": 32, "kernel.threads-max": 32, "kernel.pty.max": 2}
"""What a sandbox takes of each on average, when it is in modest use."""


def sizes() -> dict[str, int]:
    return {
        name: int(Path("/proc/sys", *name.split(".")).read_text()) for name in _NEEDED_BY_A_SANDBOX
    }


def too_small(present: Mapping[str, int], sandboxes: int) -> dict[str, int]:
    """Return the size that each pool needs, for those that so many sandboxes would exhaust."""
    needed = {name: sandboxes * for_each for name, for_each in _NEEDED_BY_A_SANDBOX.items()}
    return {name: size for name, size in needed.items() if present[name] < size}
