"""What a VM starts from, if not from nothing: a template, a fork's parent, or a saved VM."""

from dataclasses import dataclass
from pathlib import Path

from dsec.isolation.vm.qemu import Hardware

MEMORY, STATE = "memory", "state"


def disk_name(number: int) -> str:
    return f"disk-{number}.qcow2"


@dataclass(frozen=True)
class Seed:
    """A folder with disks, or with memory and the devices' state, or with both."""

    folder: Path
    hardware: Hardware
    has_processes: bool = False
    """Its memory is that of a sandbox, and not of a template."""
    is_paged: bool = False
    """Its memory is to be read as it is touched, and not mapped."""
    is_template: bool = False
    """No agent has touched it."""
