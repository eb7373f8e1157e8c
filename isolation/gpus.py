"""Finds the host's NVIDIA GPUs and MIG instances, and gathers their driver's files.

The functions that read the host block.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dsec.isolation.backend import Accelerator, Device
from dsec.isolation.plan_parts import DRIVER_DIRECTORY
from libdsec.errors import Unsupported

_KIND = "nvidia.com/gpu"
_COMMON = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools")
_LIBRARY = re.compile(
    r"lib(cuda|cudadebugger|nvidia-(ml|cfg|nvvm\d*|ptxjitcompiler|gpucomp|allocator|opencl))\.so"
)
_LDCONFIG = shutil.which("ldconfig") or "/sbin/ldconfig"


class Inventory(NamedTuple):
    """The host's GPUs, and the files, links and variables of the driver that they need."""

    gpus: dict[str, tuple[Device, ...]]
    """All the devices that each GPU needs, by its name."""
    files: Sequence[str] = ()
    links: Sequence[tuple[str, str]] = ()
    """Each link is a name and its target."""
    variables: Mapping[str, str] = {}


def _device(
    path: str, host_path: str | Path, major: int | None = None, minor: int | None = None
) -> Device:
    """Describe a device. Its numbers are read from `host_path` unless both are given."""
    if not re.fullmatch(r"/dev/([\w-]+/)?\w[\w.-]*", path):
        raise ValueError(f"{path!r} is not a device's path")
    if major is None or minor is None:
        number = os.stat(host_path).st_rdev
        major, minor = os.major(number), os.minor(number)
    return Device(path.removeprefix("/dev/"), major, minor)


def _devices_of(edits: dict[str, Any]) -> list[Device]:
    """Return the devices in CDI edits, less those for graphics, whose ioctls the filter refuses."""
    return [
        _device(
            each["path"], each.get("hostPath", each["path"]), each.get("major"), each.get("minor")
        )
        for each in edits.get("deviceNodes") or ()
        if not each["path"].startswith(("/dev/dri/", "/dev/nvidia-modeset"))
    ]


def _of_description(spec: dict[str, Any]) -> Inventory:
    """Read a CDI description.

    Its hooks are programs for a container runtime, so only the links that they would make are
    taken.
    """
    common = spec.get("containerEdits") or {}
    gpus: dict[frozenset[Device], str] = {}
    for each in spec["devices"]:
        if each["name"] != "all":  # the rest are listed twice, by number and by UUID
            nodes = frozenset(_devices_of(common) + _devices_of(each["containerEdits"]))
            gpus.setdefault(nodes, str(each["name"]))

    def is_split(nodes: frozenset[Device]) -> bool:
        return any(nodes < others for others in gpus)

    words = [word for hook in common.get("hooks") or () for word in hook.get("args") or ()]
    links = (word.partition("::") for word in words if "::" in word)
    return Inventory(
        {name: tuple(sorted(nodes)) for nodes, name in gpus.items() if not is_split(nodes)},
        [each["hostPath"] for each in common.get("mounts") or ()],
        [(os.path.basename(name), os.path.basename(target)) for target, _, name in links],
        dict(each.split("=", 1) for each in common.get("env") or ()),
    )


def from_cdi(directories: Sequence[Path]) -> Inventory | None:
    """Read the GPUs from a Container Device Interface (CDI) file, or return None if none has them.

    A later directory takes precedence.
    """
    import yaml  # imported late, since most nodes have no GPU

    for file in (
        each for directory in reversed(directories) for each in sorted(directory.glob("*"))
    ):
        try:
            text = file.read_text() if file.suffix in (".json", ".yaml", ".yml") else ""
            if _KIND in text:
                spec = json.loads(text) if file.suffix == ".json" else yaml.safe_load(text)
                if spec["kind"] == _KIND:
                    return _of_description(spec)
        except (
            OSError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            yaml.YAMLError,
        ) as error:
            raise Unsupported(f"cannot use the CDI description {file}: {error!r}") from None
    return None


def _field(file: Path, name: str) -> str:
    return "".join(re.findall(rf"(?m)^{name}:\s*(\S+)", file.read_text()))


def from_driver(root: Path = Path("/")) -> Inventory:
    """Find the GPUs through the driver's files in /proc.

    A GPU is named by its bus address. One that has MIG instances is given out only as those.
    """

    def devices(*names: str) -> tuple[Device, ...]:
        return tuple(_device(f"/dev/{name}", root / "dev" / name) for name in names)

    gpus: dict[str, tuple[Device, ...]] = {}
    driver = root / "proc/driver/nvidia"
    for about in sorted(driver.glob("gpus/*/information")):
        name = about.parent.name
        minor = _field(about, "Device Minor")
        instances = sorted(driver.glob(f"capabilities/gpu{minor}/mig/gi*/ci*"))
        if not (root / f"dev/nvidia{minor}").exists():  # as when the daemon's pod has only some
            continue
        try:
            whole = devices(*_COMMON, f"nvidia{minor}")
            if not instances:
                gpus[name] = whole
            for each in instances:
                numbers = (_field(x / "access", "DeviceFileMinor") for x in (each.parent, each))
                keys = devices(*(f"nvidia-caps/nvidia-cap{number}" for number in numbers))
                gpus[f"{name}/{each.parent.name}/{each.name}"] = whole + keys
        except FileNotFoundError as error:
            raise Unsupported(
                f"there is no {error.filename}; `nvidia-modprobe -u -c0` makes it"
            ) from None
    if not gpus:
        return Inventory({})
    listed = subprocess.run([_LDCONFIG, "-p"], capture_output=True, text=True).stdout
    paths = re.findall(r"(?m)^\s*(\S+) \(.*64.*\) => (\S+)$", listed)
    files = [path for name, path in paths if _LIBRARY.match(name)]
    if program := shutil.which("nvidia-smi"):
        files.append(program)
    return Inventory(gpus, files)


def _subdirectory_for(file: Path) -> str | None:
    """Return where a driver's file is gathered, or None if it is no library or program."""
    if ".so" in file.name:
        return "lib"
    return "bin" if "bin" in file.parent.name else None


def gather(inventory: Inventory, directory: Path) -> None:
    """Collect the driver's files in one directory.

    A sandbox then needs one mount for them, and its image needs no change.
    """
    for name in ("lib", "bin"):
        (directory / name).mkdir(parents=True)
    links = [*inventory.links]
    for given in map(Path, inventory.files):
        subdirectory = _subdirectory_for(given)
        real = given.resolve()
        if (
            subdirectory
            and real.is_file()
            and not (target := directory / subdirectory / real.name).exists()
        ):
            try:
                os.link(real, target)
            except OSError:
                shutil.copy(real, target)
        links.append((given.name, real.name))
    for each in (directory, directory / "lib", directory / "bin"):
        each.chmod(0o755)
    subprocess.run([_LDCONFIG, "-n", directory / "lib"], capture_output=True)  # makes libcuda.so.1
    for name, points_to in links:
        with contextlib.suppress(FileExistsError):
            if (directory / "lib" / points_to).exists():
                (directory / "lib" / name).symlink_to(points_to)


def accelerator(inventory: Inventory, names: Iterable[str], directory: Path) -> Accelerator:
    """Return what a sandbox needs in order to use the named GPUs."""
    devices = {each for name in names for each in inventory.gpus[name]}
    return Accelerator(tuple(sorted(devices)), str(directory), tuple(inventory.variables.items()))


def with_driver(variables: Mapping[str, str], given: Accelerator | None) -> dict[str, str]:
    """Return the variables with the driver's added, and its directories first in search paths.

    The host's driver must come before any that the image has, which would not fit the host's
    kernel.
    """
    result = dict(variables)
    if not given:
        return result
    result.update(given.variables)
    for name, subdirectory in (("LD_LIBRARY_PATH", "lib"), ("PATH", "bin")):
        directories = [
            f"{DRIVER_DIRECTORY}/{subdirectory}",
            *filter(None, result.get(name, "").split(":")),
        ]
        result[name] = ":".join(dict.fromkeys(directories))
    return result
