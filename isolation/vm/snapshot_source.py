"""What a VM starts from in place of booting: a template, a fork's parent, or a saved VM."""

from dataclasses import dataclass
from pathlib import Path

from dsec.isolation.vm.qemu import Hardware

MEMORY_FILE = "memory"
STATE_FILE = "state"
"""The state of the CPUs and the devices, as QEMU writes it for a migration."""


def disk_name(number: int) -> str:
    return f"disk-{number}.qcow2"


@dataclass(frozen=True)
class SnapshotSource:
    """A directory that holds a VM's disks, or its memory and its devices' state, or both."""

    directory: Path
    hardware: Hardware
    has_processes: bool = False
    """Whether the memory is that of a sandbox, and not of a template."""
    is_paged: bool = False
    """Whether memory and disks are read as the guest needs them, and not mapped and copied."""
    is_template: bool = False
    """Whether it comes from a template, which no agent has touched."""
