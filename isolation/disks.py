"""Hard limits on what a container writes: a project quota, or else a file system of its own."""

import contextlib
import errno
import functools
import os
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

from dsec.dsecd import _native
from dsec.dsecd._native import lib
from dsec.isolation import disk_settings
from libdsec.errors import Unavailable, Unsupported

IMAGE = "disk.img"
MOUNT = "disk"
_DEVICE = "disk.device"
_BYTES_PER_ENTRY = 8192


@functools.lru_cache(maxsize=16)
def _empty_ext4(size: int, scratch: Path) -> list[tuple[int, bytes]]:
    """Return the parts of an empty file system that are not zeros, with their offsets.

    The file system has no journal, since it need not survive a crash of the host.
    """
    program = shutil.which("mkfs.ext4", path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")
    if program is None:
        raise Unsupported("the node needs `e2fsprogs` to make a sandbox's disk")
    with tempfile.TemporaryFile(dir=scratch) as file:
        file.truncate(size)
        fd = file.fileno()
        # -F is given twice, since a layer may have been mounted by the same name in /proc.
        command = [program, "-qFF", "-b4096", "-m0", f"-i{_BYTES_PER_ENTRY}", "-I256"]
        command += ["-O", "^has_journal,^resize_inode,sparse_super2"]
        command += ["-E", "lazy_itable_init=1,nodiscard,num_backup_sb=0", f"/proc/self/fd/{fd}"]
        done = subprocess.run(command, pass_fds=[fd], capture_output=True, text=True)
        if done.returncode:
            raise Unavailable(f"mkfs.ext4 failed: {done.stderr.strip()}")
        parts = []
        end = 0
        with contextlib.suppress(OSError):  # ENXIO, past the last data
            while True:
                start = os.lseek(fd, end, os.SEEK_DATA)
                end = os.lseek(fd, start, os.SEEK_HOLE)
                parts.append((start, os.pread(fd, end - start, start)))
        return [part for part in parts if part[1].strip(b"\0")]


def write_ext4(path: Path, size: int, scratch: Path) -> None:
    """Make a sparse file that holds an empty ext4 file system."""
    with path.open("xb", buffering=0) as image:
        image.truncate(size)
        for offset, data in _empty_ext4(size, scratch):
            os.pwrite(image.fileno(), data, offset)


class Disks:
    """Makes the directories of containers that have a disk limit.

    Where the host's file system has project quotas, each directory is a project, whose id is the
    host's id for the sandbox's root. Elsewhere each gets an ext4 image on a loop device. All the
    methods block.
    """

    def __init__(self, parent: Path, first_id: int) -> None:
        self.has_quotas = lib.quota_probe(bytes(parent)) == 0
        (parent.parent / disk_settings.NAME).touch(0o600)
        self._parent = parent
        self._first_id = first_id
        self._mount_lock = threading.Lock()
        """This is held while a running sandbox's disk is mounted here, which is for a moment."""

    def make(self, directory: Path, size: int, project: int) -> None:
        """Make a sandbox's directory. Without quotas, `MOUNT` stays mounted until `hand_over`."""
        try:
            directory.mkdir(mode=0o700)
            if not self.has_quotas:
                self._mount_image(directory, size)
            elif status := lib.quota_set(bytes(directory), project, size, size // _BYTES_PER_ENTRY):
                raise OSError(-status, os.strerror(-status))
        except OSError as error:
            if error.errno in (errno.ENODEV, errno.ENOENT, errno.EPERM):
                raise Unsupported(
                    f"disk_limit_mb needs project quotas, or loop devices and ext4: {error}"
                ) from None
            raise Unavailable(f"cannot make the sandbox's disk: {error}") from None

    def _mount_image(self, directory: Path, size: int) -> None:
        write_ext4(directory / IMAGE, size, self._parent)
        (directory / MOUNT).mkdir()
        options = b"noinit_itable,discard,nobarrier"  # discard gives the space of deletions back
        device = _native.mount_through_loop_device(
            directory / IMAGE, directory / MOUNT, "ext4", 0, options
        )
        (directory / _DEVICE).symlink_to(device)

    def open_changes(self, directory: Path) -> int:
        """Open the directory that holds a running sandbox's `upper` and `work`."""
        if not (directory / IMAGE).exists():
            return os.open(directory, os.O_PATH)
        with self._mount_lock:
            _native.mount((directory / _DEVICE).readlink(), directory / MOUNT, "ext4", 0)
            try:
                return os.open(directory / MOUNT, os.O_PATH)
            finally:
                _native.unmount(directory / MOUNT)

    def hand_over(self, directory: Path) -> None:
        """Unmount the daemon's copy of the disk. The sandbox has its own, which goes with it."""
        if (directory / MOUNT).is_mount():
            _native.unmount(directory / MOUNT)

    def release(self, directory: str) -> None:
        """Prepare a sandbox's directory for removal: lift its quota, and allow no more mounts."""
        if self.has_quotas:
            lib.quota_clear(os.fsencode(directory), self._first_id)
        device = f"{directory}/{_DEVICE}"
        if os.path.islink(device):
            with self._mount_lock:
                os.unlink(device)
