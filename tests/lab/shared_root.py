"""The lab's usual guest, which has a kernel of its own and sees the host's files, read-only.

It has pure cgroup v2, and a disk with project quotas. Its /dev/pmem0 is the starter image's layer,
which a node on the host loads on demand.
"""

import contextlib
import shutil
import sys
from pathlib import Path

import click

from lab import qemu
from lab.kernels import prepare_kernel, run
from lab.stores import fill_store
from libdsec import DSecContainerRunArgs
from support.nodes import Node

CHECKOUT = Path(__file__).resolve().parents[2]
_HOSTS_FILES = "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"


def make_initramfs(scratch, kernel, arguments):
    """Write the guest's initramfs, which runs pytest with `arguments` and then powers off."""
    tree = scratch / "initramfs"
    shutil.copytree(kernel / "modules", tree / "modules")
    for name in ("bin", "dev", "host"):
        (tree / name).mkdir()
    shutil.copy(shutil.which("busybox"), tree / "bin")
    shutil.copy(Path(__file__).with_name("init"), tree)
    job = qemu.job(sys.executable, CHECKOUT, "/var/tmp/store", arguments)
    (tree / "job").write_text(f"{job}/run/busybox poweroff -f\n")
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    run("busybox", "cpio", "-o", "-H", "newc", "-F", scratch / "initrd", input=names, cwd=tree)


def make_disk(scratch, *, for_vms):
    """Write the guest's disk, with project quotas and a store."""
    fill_store(scratch, scratch / "disk/store", for_vms=for_vms)
    (scratch / "disk").chmod(0o755)
    run("mkfs.ext4", "-q", "-d", scratch / "disk", scratch / "disk.img", "16G")
    run("tune2fs", "-O", "project,quota", "-Q", "prjquota", scratch / "disk.img")


@contextlib.contextmanager
def served_layer(scratch):
    """Yield the path at which a layer server on the host serves the starter image's layer.

    A sandbox keeps that file open.
    """
    with contextlib.closing(Node(scratch / "node", store=scratch / "disk/store")) as node:
        node.client.run_container(DSecContainerRunArgs("debian"))
        [layer] = node.client.inspect_image("debian").layers
        yield Path(
            f"/proc/{node.layer_server()}/root{node.state}/layer-server/files", layer.digest[7:]
        )
        [now] = node.client.inspect_image("debian").layers
        click.echo(
            f"lab: the host fetched {now.cached_bytes / now.size_bytes:.0%} of the pmem layer"
        )


def run_tests(scratch, series, topology, minutes, arguments):
    """Run `pytest ARGUMENTS` under that series of kernel, and return its exit code."""
    kernel = prepare_kernel(series)
    make_initramfs(scratch, kernel, arguments)
    make_disk(scratch, for_vms=topology == "kvm")
    options = ["-kernel", kernel / "kernel", "-initrd", scratch / "initrd"]
    options += ["-append", qemu.KERNEL_OPTIONS, "-virtfs", _HOSTS_FILES]
    options += qemu.disk_options(scratch / "disk.img")
    with served_layer(scratch) as layer:
        memory = f"mem-path={layer},size={layer.stat().st_size},share=off,readonly=on"
        options += ["-object", f"memory-backend-file,id=layer,{memory}"]
        options += ["-device", "virtio-pmem-pci,memdev=layer"]
        return qemu.boot(options, topology, minutes)
