"""Makes, checks and opens the files that a VM starts from: disks, a kernel and an initramfs.

The functions here block.
"""

import contextlib
import errno
import functools
import os
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from dsec.dsecd._native import AETHER, GUEST
from dsec.isolation import disks
from dsec.isolation.vm import qemu
from dsec.isolation.vm.guest_plan import KERNEL_MOUNT
from libdsec.errors import InvalidArgument, Unavailable

# These are names in the layers that `dsecctl vm` makes.
KERNEL_DIRECTORY = "dsec-kernel"
DISK_DIRECTORY = "dsec-disk"
DISK_FILE = "disk.qcow2"

QCOW2 = b"QFI\xfb"
"""The first bytes of a qcow2 file."""
_HAS_DATA_FILE = 4  # a bit of the header's incompatible features
_MAX_BOOT_BYTES = 256 << 20
_MAX_DISK_BYTES = 16 << 40


def close_with(stack: contextlib.ExitStack, fd: int) -> int:
    """Have `stack` close a descriptor, and return that descriptor."""
    stack.callback(os.close, fd)
    return fd


def open_in_layer(
    layer: str, path: str, stack: contextlib.ExitStack, kind: int = stat.S_IFREG
) -> str:
    """Open a file in a mounted layer, and return a path to it that lasts as long as `stack`.

    No symbolic link is followed, since the layer comes from a user.
    """
    fd = close_with(stack, os.open(layer, os.O_PATH))
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for name in path.split("/"):
            fd = close_with(stack, os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=fd))
        if stat.S_IFMT(os.fstat(fd).st_mode) == kind:
            return f"/proc/{os.getpid()}/fd/{fd}"
    raise InvalidArgument(f"the layer has no /{path}; `dsecctl vm` makes kernels and disks")


def _qemu_img(*arguments: object) -> None:
    command = [qemu.find_program("qemu-img"), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(f"qemu-img failed: {done.stderr.strip()}")


@functools.lru_cache(maxsize=16)
def empty_disk(size: int, scratch: Path, *, has_ext4: bool) -> bytes:
    """Return a qcow2 file's bytes, for a disk that is blank or has an empty ext4."""
    with tempfile.TemporaryDirectory(dir=scratch) as directory:
        if has_ext4:
            disks.write_ext4(Path(directory, "raw"), size, scratch)
            _qemu_img(
                "convert", "-f", "raw", "-O", "qcow2", f"{directory}/raw", f"{directory}/disk"
            )
        else:
            _qemu_img("create", "-f", "qcow2", f"{directory}/disk", size)
        return Path(directory, "disk").read_bytes()


def claimed_size(path: Path) -> int:
    """Return the virtual size in the header of a disk that QEMU has written."""
    with path.open("rb") as file:
        return int.from_bytes(file.read(32)[24:], "big")


def size_of_disk(path: str | Path) -> int:
    """Return a disk image's virtual size.

    Refuse an image that is not qcow2, or that names another file, since QEMU would read that file.
    """
    with open(path, "rb") as file:
        header = file.read(80).ljust(80, b"\0")
    size = int.from_bytes(header[24:32], "big")
    if not header.startswith(QCOW2) or not 0 < size <= _MAX_DISK_BYTES:
        raise InvalidArgument("the disk is not qcow2 of up to 16 TiB; use `dsecctl vm import`")
    version = header[7]
    has_backing_file = any(header[8:16])
    if has_backing_file or (version > 2 and header[79] & _HAS_DATA_FILE):
        raise InvalidArgument(
            "the disk names a backing or data file; if you trust it, run `qemu-img convert`"
        )
    return size


def copy(source: str | Path, target: Path) -> None:
    """Copy a file, keeping its holes, and sharing its blocks where the file system can."""
    with open(source, "rb", buffering=0) as old, target.open("xb", buffering=0) as new:
        size = os.fstat(old.fileno()).st_size
        new.truncate(size)
        at = 0
        while at < size:
            try:
                at = old.seek(at, os.SEEK_DATA)
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
                break
            count = min(old.seek(at, os.SEEK_HOLE) - at, 16 << 20)
            try:
                done = os.copy_file_range(old.fileno(), new.fileno(), count, at, at)
            except OSError:
                done = os.pwrite(new.fileno(), os.pread(old.fileno(), count, at), at)
            if not done:
                raise OSError(errno.EIO, "a disk shrank while it was copied")
            at += done


def _boot_entries(kernel_layer: str) -> Iterator[tuple[str, int, bytes]]:
    """Yield the path, the mode and the content of each entry of the initramfs."""
    for name in ("modules", "disk", "data", "root", "run", "lib", "sbin"):
        yield name, stat.S_IFDIR | 0o755, b""
    yield "init", stat.S_IFREG | 0o755, GUEST.read_bytes()
    yield "aether", stat.S_IFREG | 0o755, AETHER.read_bytes()
    yield "dev-random", stat.S_IFCHR | 0o600, b""
    # By these the kernel loads the rest of its modules, once its layer is mounted.
    for name, target in (("lib/modules", "modules"), ("sbin/modprobe", "busybox")):
        yield name, stat.S_IFLNK | 0o777, f"{KERNEL_MOUNT}/{KERNEL_DIRECTORY}/{target}".encode()
    with contextlib.ExitStack() as stack:
        directory = open_in_layer(kernel_layer, f"{KERNEL_DIRECTORY}/boot", stack, stat.S_IFDIR)
        for name in sorted(os.listdir(directory)):
            with open(open_in_layer(directory, name, stack), "rb") as module:
                yield f"modules/{name}", stat.S_IFREG | 0o644, module.read(_MAX_BOOT_BYTES)
    yield "TRAILER!!!", 0, b""


def initramfs(kernel_layer: str) -> int:
    """Build a microVM's initramfs, a cpio archive in the "newc" form, and return its descriptor."""
    with open(os.memfd_create("initramfs"), "w+b") as archive:
        for number, (path, mode, data) in enumerate(_boot_entries(kernel_layer), 1):
            name = os.fsencode(path) + b"\0"
            device = (1, 9) if stat.S_ISCHR(mode) else (0, 0)  # The only device is urandom.
            fields = (number, mode, 0, 0, 1, 0, len(data), 0, 0, *device, len(name), 0)
            for part in (b"070701" + b"%08x" * len(fields) % fields + name, data):
                archive.write(part + bytes(-len(part) % 4))
            if archive.tell() > _MAX_BOOT_BYTES:
                raise InvalidArgument(
                    f"the kernel's first modules pass {_MAX_BOOT_BYTES >> 20} MiB"
                )
        return os.dup(archive.fileno())
