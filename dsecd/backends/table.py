"""The list of backends."""

from collections.abc import Mapping

from dsec.dsecd.backends.base import Backend
from dsec.dsecd.backends.container import ContainerBackend
from dsec.dsecd.backends.vm.backend import FullVmBackend, MicroVmBackend

BACKENDS: Mapping[str, type[Backend]] = {
    "container": ContainerBackend,
    "microvm": MicroVmBackend,
    "vm": FullVmBackend,
}
"""Each has the name under which `libdsec.args.BACKENDS` lists its run arguments."""
