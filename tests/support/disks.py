"""Starts a node whose state directory is on a small file system, and fills that file system."""

import contextlib
import errno
import os
import subprocess
from pathlib import Path

from support.nodes import BIN

RESERVE_MB = 200


@contextlib.contextmanager
def node_on_a_small_disk(directory, start_node):
    """Yield a node whose state is on a disk of 1 GiB, which the test can reach at `node.disk`.

    A separate process keeps the disk mounted, in a private mount namespace in which each of the
    node's daemons is started.
    """
    subprocess.run(["mkfs.ext4", "-qm0", "-N40000", directory / "image", "1G"], check=True)
    (directory / "disk").mkdir()
    script = "mount -o loop image disk && echo && exec cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": directory}
    with subprocess.Popen(["unshare", "--mount", "sh", "-c", script], **pipes) as holder:
        assert holder.stdout.readline()
        command = ["nsenter", f"--mount=/proc/{holder.pid}/ns/mnt", BIN / "dsecd"]
        state = directory / "disk/state"
        with start_node(command=command, state_dir=state, disk_reserve_mb=RESERVE_MB) as node:
            node.disk = Path(f"/proc/{holder.pid}/root{directory}/disk")
            node.visible_state = node.disk / "state"
            yield node
    (directory / "image").unlink()


def free_mb(node):
    disk = os.statvfs(node.disk)
    return disk.f_bavail * disk.f_frsize >> 20


def fill(path, leaving_mb=0):
    """Fill the disk with one file, as a program outside DSec would, but for `leaving_mb`."""
    disk = os.statvfs(path.parent)
    size = disk.f_bavail * disk.f_frsize - (leaving_mb + 1 << 20)
    with path.open("wb", buffering=0) as file:
        try:
            os.posix_fallocate(file.fileno(), 0, max(size, 1))
            file.seek(0, os.SEEK_END)
            while not leaving_mb:
                file.write(bytes(1024))
        except OSError as error:
            if error.errno != errno.ENOSPC or leaving_mb:
                raise
