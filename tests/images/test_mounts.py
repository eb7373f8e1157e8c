import subprocess
import sys

FORCE_THE_FALLBACK = """
import errno, os, sys
from pathlib import Path
from dsec.dsecd import _native
from dsec.lazyfs import erofs_mount

def only_devices(source, *rest, mount=_native.mount):
    if source.is_file():
        raise OSError(errno.ENOTBLK, "as before Linux 6.12")
    mount(source, *rest)

_native.enter_private_mount_namespace()
control = os.stat("/dev/loop-control")
_native.mount(Path("tmpfs"), Path("/dev"), "tmpfs", 0)  # as in a pod, where no new device appears
os.mknod("/dev/loop-control", control.st_mode, control.st_rdev)
_native.mount = only_devices
layer, target = map(Path, sys.argv[1:])
erofs_mount.mount_erofs(layer, target)
print((target / "file").read_text(), Path("/proc/mounts").read_text().splitlines()[-1][:9])
"""


def test_a_kernel_that_mounts_only_devices_gets_a_loop_device(tmp_path):
    for name in ("tree", "target"):
        (tmp_path / name).mkdir()
    (tmp_path / "tree/file").write_text("content")
    subprocess.run(["mkfs.erofs", "--quiet", "layer", "tree"], cwd=tmp_path, check=True)
    command = [sys.executable, "-c", FORCE_THE_FALLBACK, tmp_path / "layer", tmp_path / "target"]
    assert subprocess.check_output(command, text=True, cwd=tmp_path) == "content /dev/loop\n"


READ_A_FILE_THAT_IS_CUT_SHORT = """
import sys
from pathlib import Path
from dsec.dsecd import _native
from dsec.lazyfs import erofs_mount
from dsec.lazyfs.building.erofs import Inode, Layout

_native.enter_private_mount_namespace()
layer, target = map(Path, sys.argv[1:])
root = Inode(0o40755, entries={b"file": Inode(0o100644, size=8192)})
layer.write_bytes(Layout(root).metadata() + b"x" * 4608)
erofs_mount.mount_erofs(layer, target)
(target / "file").read_bytes()
"""


def test_a_read_that_is_cut_short_fails_and_gives_no_zeros(tmp_path):
    (tmp_path / "target").mkdir()
    command = [sys.executable, "-c", READ_A_FILE_THAT_IS_CUT_SHORT, "layer", tmp_path / "target"]
    done = subprocess.run(command, text=True, cwd=tmp_path, capture_output=True)
    assert done.stderr.endswith("Input/output error\n") and "read_bytes" in done.stderr
