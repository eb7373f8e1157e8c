"""The file in a jail's directory from which a later daemon adopts the VM.

It is written once the VM has started, so a jail that lacks it is not adopted. Its modification time
is the time at which the VM was last used.
"""

import json
from pathlib import Path
from typing import NamedTuple, Self

from dsec.isolation.vm.qemu import Hardware
from dsec.isolation.vm.runner import JailFiles
from libdsec.atomic_files import replace_file
from libdsec.versions import check_version

RECORD_FILE = "machine.json"
_FORMAT = 2
"""Format 1 has no `saved_disks`."""


class VmRecord(NamedTuple):
    """What a daemon must know of a running VM, and cannot learn from its jail."""

    hardware: Hardware
    jail_files: JailFiles
    network_slot: int | None
    """The slot whose addresses the guest has been given, if any."""

    @classmethod
    def read(cls, directory: Path) -> Self:
        stored = json.loads((directory / RECORD_FILE).read_text())
        check_version(
            "a VM that runs here", found=stored["format"], supported=_FORMAT, remedy="go back to it"
        )
        return cls(Hardware(**stored["shape"]), JailFiles(**stored["held"]), stored["slot"])

    def write(self, directory: Path) -> None:
        stored = {
            "shape": vars(self.hardware),
            "held": vars(self.jail_files),
            "format": _FORMAT,
            "slot": self.network_slot,
        }
        replace_file(directory / RECORD_FILE, json.dumps(stored), durable=False)
