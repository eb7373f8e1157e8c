"""Prepares what VMs run: a microVM's kernel, a full VM's disk, and the agent for such a disk."""

import contextlib
import gzip
import lzma
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import zstandard

from dsec.dsecd._native import AETHER, GUEST
from dsec.isolation.vm.files import DISK_DIRECTORY, DISK_FILE, KERNEL_DIRECTORY, QCOW2, size_of_disk
from dsec.isolation.vm.guest_plan import AGENT_DIRECTORY
from libdsec import ImageInfo, InvalidArgument, Unavailable, Unsupported
from libdsec._exchange import ProgressHandler
from libdsec.sync import DSecClient

_BOOT_MODULES = """
    virtio_pci virtio_console virtio_balloon virtio_net virtio_blk virtio_pmem nd_pmem
    crc32c_generic erofs overlay ext4
""".split()  # noqa: SIM905
_UNPACKERS = {".xz": lzma.decompress, ".gz": gzip.decompress}
_UNIT = f"""[Unit]
Description=DSec's agent
After=multi-user.target

[Service]
ExecStart={AGENT_DIRECTORY}/dsec-guest
Delegate=yes
TasksMax=infinity
OOMPolicy=continue
IgnoreSIGPIPE=no
LimitNOFILE=65536

[Install]
WantedBy=multi-user.target
"""


def run(*command: object, cwd: Path | None = None) -> str:
    """Run a program, which may be in /sbin, and return its output. Raise if it fails."""
    path = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"
    program = shutil.which(str(command[0]), path=path)
    if not program:
        raise Unsupported(f"this needs {command[0]}; docs/vms.md lists the packages")
    words = [program, *map(str, command[1:])]
    done = subprocess.run(words, capture_output=True, text=True, cwd=cwd)
    if done.returncode:
        raise Unavailable(f"{command[0]} failed: {done.stderr.strip()[-1000:]}")
    return done.stdout


def newest_package(pattern: str) -> str:
    """Return the newest kernel package that apt knows and whose name matches `pattern`."""
    names = run("apt-cache", "pkgnames", "linux-image-").split()
    fitting = [name for name in names if re.fullmatch(pattern, name)]
    if not fitting:
        raise Unsupported("apt knows no such kernel; name a package or a file, or run `apt update`")
    return max(fitting, key=lambda name: [*map(int, re.findall(r"\d+", name))])


def unpack_package(package: str, target: Path) -> None:
    """Unpack a package into `target`, without installing it. It is a .deb, or a name for apt."""
    with tempfile.TemporaryDirectory(dir=target.parent) as directory:
        if not package.endswith(".deb"):
            options = ("-qq", "-o", "APT::Sandbox::User=root")
            run("apt-get", "download", *options, "--", package, cwd=Path(directory))
            package = str(next(Path(directory).glob("*.deb")))
        run("dpkg-deb", "-x", os.path.abspath(package), target)


def _copy_modules(source: Path, target: Path) -> None:
    """Copy kernel modules and decompress them, since the guest's modprobe may be unable to."""
    shutil.copytree(source, target, symlinks=True, ignore=shutil.ignore_patterns("build", "source"))
    for path in [*target.rglob("*.ko.*")]:
        unpack = (
            _UNPACKERS.get(path.suffix) or zstandard.ZstdDecompressor().decompressobj().decompress
        )
        path.with_suffix("").write_bytes(unpack(path.read_bytes()))
        path.unlink()


def boot_modules(root: Path, release: str, names: list[str]) -> list[Path]:
    """Return the files of these modules and their dependencies, in the order to load them.

    `root` is the directory that holds lib/modules.
    """
    run("depmod", "-b", root, release)
    listing = run(
        "modprobe", "-C", os.devnull, "-d", root, "-S", release, "--show-depends", "-a", *names
    )
    return [*map(Path, dict.fromkeys(re.findall(r"insmod (\S+)", listing)))]


def _lay_out_kernel(kernel: Path, modules: Path | None, scratch: Path) -> Path:
    """Arrange the files of a kernel's layer under `scratch`, and return their directory."""
    with kernel.open("rb") as file:
        if file.read(0x206)[-4:] != b"HdrS":
            raise InvalidArgument(f"{kernel} is not a bzImage, as /boot/vmlinuz is")
    tree = scratch / "lib"
    (tree / "boot").mkdir(parents=True)
    shutil.copyfile(kernel, tree / "kernel")
    if modules:
        _copy_modules(modules, tree / "modules" / modules.name)
        for number, path in enumerate(boot_modules(scratch, modules.name, _BOOT_MODULES)):
            os.link(path, tree / "boot" / f"{number:03}-{path.name}")
        unpack_package("busybox-static", scratch / "busybox")
        shutil.copy(next((scratch / "busybox").glob("**/bin/busybox")), tree)
    (tree / "kernel").chmod(0o644)
    return tree


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(
        prefix="dsec-vm-", dir=os.environ.get("TMPDIR", "/var/tmp")
    ) as name:
        yield Path(name)


@contextlib.contextmanager
def kernel_directory(
    package: str | None, kernel: Path | None, modules: Path | None
) -> Iterator[Path]:
    """Yield a temporary directory with the files of a kernel's layer.

    They come from `kernel` and `modules`, or else from `package`. The default is Debian's newest
    cloud kernel.
    """
    with _scratch() as scratch:
        if not kernel:
            usual = r"linux-image-\d+\.\d+\.[-+.0-9deb]+-cloud-amd64"
            root = scratch / "package"
            unpack_package(package or newest_package(usual), root)
            kernel = next(root.glob("boot/vmlinuz-*"), None)
            if not kernel:
                raise InvalidArgument(f"{package} has no kernel; name the one that it depends on")
            modules = next(root.glob("**/lib/modules/*"), None)
        yield _lay_out_kernel(kernel, modules.resolve() if modules else None, scratch)


def store_kernel(
    client: DSecClient, directory: Path, name: str, on_progress: ProgressHandler | None = None
) -> ImageInfo:
    """Store a directory from `kernel_directory` as the layer `name`."""
    return client.build_layer(
        directory, name, at=f"/{KERNEL_DIRECTORY}", mtime=0, on_progress=on_progress
    )


def import_disk(
    client: DSecClient, disk: Path, name: str, on_progress: ProgressHandler | None = None
) -> ImageInfo:
    """Store a qcow2 or raw disk as the layer `name`.

    It is converted to qcow2 with no compression, backing file or snapshot, so that the store can
    cut it into chunks.
    """
    with disk.open("rb") as file, _scratch() as scratch:
        kind = "qcow2" if file.read(4) == QCOW2 and size_of_disk(disk) else "raw"
        run("qemu-img", "convert", "-f", kind, "-O", "qcow2", disk.absolute(), scratch / DISK_FILE)
        (scratch / DISK_FILE).chmod(0o644)
        at = f"/{DISK_DIRECTORY}"
        return client.build_layer(scratch, name, at=at, mtime=0, on_progress=on_progress)


def install_agent(root: Path) -> None:
    """Install aether as a service, in the root directory of a system that has systemd."""
    units = root / "etc/systemd/system"
    programs = root / AGENT_DIRECTORY[1:]
    wanted = units / "multi-user.target.wants"
    if not (root / "etc").is_dir():
        raise InvalidArgument(f"{root} has no etc, and so is not a system's root")
    for directory in (programs, wanted):
        if not directory.resolve().is_relative_to(root.resolve()):
            raise InvalidArgument(f"a link leads {directory} out of the root")
        directory.mkdir(parents=True, exist_ok=True)
    unit = "dsec-guest.service"
    for path in (programs / AETHER.name, programs / GUEST.name, units / unit, wanted / unit):
        path.unlink(missing_ok=True)
    for program in (AETHER, GUEST):
        shutil.copy(program, programs)
    (units / unit).write_text(_UNIT)
    (wanted / unit).symlink_to(f"../{unit}")
