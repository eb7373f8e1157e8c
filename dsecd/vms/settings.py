"""What a create may say of a VM, beyond what it says of any sandbox."""

import dataclasses
import posixpath
from dataclasses import dataclass
from typing import Any

from libdsec import checks
from libdsec.args import BACKENDS
from libdsec.errors import InvalidArgument, Unsupported

DEFAULT_DISK_MB = 64 << 10
_NO_VM_HAS = ("protected_paths", "hidden_paths", "gpus", "ksm_fixed_layout")
_NO_FULL_VM_HAS = ("layers", "disk_limit_mb", "aliases", "entrypoint")
_ONLY_AETHER_HAS = (
    *("init_user", "env", "workdir", "hostname", "shell_init", "command", "healthcheck"),
    "shm_size_mb",
)


@dataclass(frozen=True)
class VmSettings:
    backend: str
    layer_device: str = "pmem"
    data_disk_mb: int | None = None
    data_disk_path: str = ""
    firmware: str = "kernel"
    aether: bool = True
    plain_devices: bool = False
    kernel: dict[str, Any] | None = None
    """The fields of its kernel's layer, once that is settled."""


def backend_of(given: dict[str, Any]) -> str:
    return checks.choice("backend", given.get("backend", "container"), BACKENDS)


def defaults(backend: str) -> dict[str, Any]:
    fields = dataclasses.fields(BACKENDS[backend])
    return {field.name: field.default for field in fields} | {"backend": "container"}


def _refuse(args: dict[str, Any], names: tuple[str, ...], what: str) -> None:
    for name in filter(args.get, names):
        raise Unsupported(f"{what} cannot have {name}; docs/vms.md lists what each backend has")


def checked(backend: str, args: dict[str, Any]) -> VmSettings | None:
    if backend == "container":
        return None
    _refuse(args, _NO_VM_HAS, "a VM")
    if backend == "vm":
        _refuse(args, _NO_FULL_VM_HAS, "a full VM")
        if not checks.flag("aether", args["aether"]):
            _refuse(args, _ONLY_AETHER_HAS, "a VM with no aether")
        return VmSettings(
            backend,
            firmware=checks.choice("firmware", args["firmware"], ("bios", "uefi")),
            aether=args["aether"],
            plain_devices=checks.flag("plain_devices", args["plain_devices"]),
        )
    size, path = args["data_disk_mb"], checks.text("data_disk_path", args["data_disk_path"], 1024)
    if not path.startswith("/") or not path.strip("/") or posixpath.normpath(path) != path:
        raise InvalidArgument(f"data_disk_path must be a plain path below /, not {path!r}")
    return VmSettings(
        backend,
        layer_device=checks.choice("layer_device", args["layer_device"], ("pmem", "blk")),
        data_disk_mb=None if size is None else checks.integer("data_disk_mb", size, 8, 1 << 23),
        data_disk_path=path,
    )
