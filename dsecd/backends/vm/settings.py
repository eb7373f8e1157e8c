"""What a create may say of a VM, beyond what it says of any sandbox."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from dsec.dsecd.backends.base import Settings
from libdsec import checks
from libdsec.errors import InvalidArgument, Unsupported
from libdsec.results import from_wire

_NO_VM_HAS = ("protected_paths", "hidden_paths", "mounts", "gpus", "ksm_fixed_layout")
_NO_FULL_VM_HAS = ("layers", "disk_limit_mb", "aliases", "entrypoint")
_ONLY_AETHER_HAS = (
    "init_user",
    "env",
    "workdir",
    "hostname",
    "shell_init",
    "command",
    "healthcheck",
    "shm_size_mb",
)


@dataclass(frozen=True)
class VmSettings:
    """A VM's own settings. Their fields are stored in its record, and with it when it is saved."""

    backend: str
    layer_device: Literal["pmem", "blk"] = "pmem"
    data_disk_mb: int | None = None
    data_disk_path: str = ""
    firmware: Literal["kernel", "bios", "uefi"] = "kernel"
    aether: bool = True
    plain_devices: bool = False
    kernel: dict[str, Any] | None = None
    """The fields of a microVM's kernel's layer, once the node has chosen that."""

    @classmethod
    def from_stored(cls, stored: Settings) -> Self:
        assert stored is not None
        return from_wire(cls, stored)


def _refuse(args: Mapping[str, Any], names: tuple[str, ...], what: str) -> None:
    given = [name for name in names if args.get(name)]
    if given:
        raise Unsupported(f"{what} cannot have {given[0]}; docs/vms.md lists what each backend has")


def of_microvm(args: Mapping[str, Any]) -> VmSettings:
    """Check a microVM's run arguments."""
    _refuse(args, _NO_VM_HAS, "a VM")
    path = checks.text("data_disk_path", args["data_disk_path"], 1024)
    if not path.startswith("/") or not path.strip("/") or posixpath.normpath(path) != path:
        raise InvalidArgument(f"data_disk_path must be a plain path below /, not {path!r}")
    size = args["data_disk_mb"]
    checks.choice("layer_device", args["layer_device"], ("pmem", "blk"))
    return VmSettings(
        "microvm",
        layer_device=args["layer_device"],
        data_disk_mb=None if size is None else checks.integer("data_disk_mb", size, 8, 1 << 23),
        data_disk_path=path,
    )


def of_full_vm(args: Mapping[str, Any]) -> VmSettings:
    """Check a full VM's run arguments."""
    _refuse(args, _NO_VM_HAS, "a VM")
    _refuse(args, _NO_FULL_VM_HAS, "a full VM")
    if not checks.flag("aether", args["aether"]):
        _refuse(args, _ONLY_AETHER_HAS, "a VM with no aether")
    checks.choice("firmware", args["firmware"], ("bios", "uefi"))
    return VmSettings(
        "vm",
        firmware=args["firmware"],
        aether=args["aether"],
        plain_devices=checks.flag("plain_devices", args["plain_devices"]),
    )
