"""The kernel lab: boots one of Debian's kernels under QEMU, and runs tests in it.

The guest has pure cgroup v2, and a disk with project quotas. It sees the host's files, read-only.
Its /dev/pmem0 is the starter image's layer, which a node on the host loads on demand.
"""

import contextlib
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click

CHECKOUT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(CHECKOUT / "tests"))

from dsec.tools.harness.bounded_run import bounded_run  # noqa: E402
from lab.kernels import prepare_kernel, run  # noqa: E402
from libdsec import DSecContainerRunArgs  # noqa: E402
from libdsec.sync import DSecClient  # noqa: E402
from support import starter  # noqa: E402
from support.nodes import Node, write_config  # noqa: E402

USUAL = ["tests/conformance/test_isolation.py", "tests/conformance/test_limits.py"]
USUAL += ["tests/lab/in_guest.py"]
TOPOLOGIES = {
    "plain": ["-smp", "2"],
    "threads": ["-smp", "2,threads=2", "-cpu", "qemu64,vendor=GenuineIntel"],
    "numa": [
        *("-smp", "4,sockets=2"),
        *("-object", "memory-backend-ram,id=a,size=1536M", "-numa", "node,cpus=0-1,memdev=a"),
        *("-object", "memory-backend-ram,id=b,size=1536M", "-numa", "node,cpus=2-3,memdev=b"),
    ],
}
VERDICT = "lab: pytest exited with "


def make_initramfs(scratch, kernel, arguments):
    """Write the guest's initramfs, which runs pytest with `arguments` and then powers off."""
    tree = scratch / "initramfs"
    shutil.copytree(kernel / "modules", tree / "modules")
    for name in ("bin", "dev", "host"):
        (tree / name).mkdir()
    shutil.copy(shutil.which("busybox"), tree / "bin")
    shutil.copy(Path(__file__).with_name("init"), tree)
    pytest = [sys.executable, "-Pm", "pytest", "-p", "no:cacheprovider", "--timeout", "1500"]
    pytest += ["--store", "/var/tmp/store", "--vitals", "/var/tmp/vitals.log"]
    pytest += ["--color=no", *arguments]
    (tree / "job").write_text(
        "export PATH=/usr/sbin:/usr/bin TMPDIR=/var/tmp HOME=/var/tmp DSEC_TEST_SLOWNESS=5\n"
        "export HYPOTHESIS_STORAGE_DIRECTORY=/var/tmp/hypothesis\n"
        f"cd {shlex.quote(str(CHECKOUT))}; uname -r; {shlex.join(pytest)} </dev/null\n"
        f"echo {VERDICT}$?; /run/busybox poweroff -f\n"
    )
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    run("busybox", "cpio", "-o", "-H", "newc", "-F", scratch / "initrd", input=names, cwd=tree)


def make_disk(scratch):
    """Write the guest's disk, with project quotas and a store that has the starter image.

    The image is imported here on the host, where that is quick.
    """
    config = write_config(scratch, store=scratch / "disk/store")
    with DSecClient.embedded(config=config) as client:
        client.import_image(starter.tarball(), "debian")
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


def boot(scratch, kernel, layer, topology, minutes):
    """Run the guest, copy its console to our output, and return the exit code of its pytest."""
    has_kvm = (
        re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text()) and Path("/dev/kvm").exists()
    )
    command = ["timeout", "--foreground", f"{minutes}m", "qemu-system-x86_64", "-M", "q35"]
    # With a thread for each CPU, QEMU 7.2 can miss the kernel's patches to its own code.
    command += ["-accel", "kvm", "-cpu", "host"] if has_kvm else ["-accel", "tcg,thread=single"]
    command += [
        "-m",
        "3G,slots=1,maxmem=8G",
        *TOPOLOGIES[topology],
        "-nodefaults",
        "-no-reboot",
        "-display",
        "none",
    ]
    command += ["-serial", "stdio", "-kernel", kernel / "kernel", "-initrd", scratch / "initrd"]
    command += ["-append", "console=ttyS0 loglevel=1 panic=-1 mitigations=off"]
    command += ["-drive", f"file={scratch}/disk.img,format=raw,if=virtio,cache=unsafe"]
    memory = f"mem-path={layer},size={layer.stat().st_size},share=off,readonly=on"
    command += ["-object", f"memory-backend-file,id=layer,{memory}"]
    command += ["-device", "virtio-pmem-pci,memdev=layer"]
    command += [
        "-virtfs",
        "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
    ]
    said = ""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as qemu:
        while data := qemu.stdout.read1():
            said = said[-1000:] + (text := data.decode(errors="replace").replace("\r", ""))
            print(text, end="", flush=True)
    if not (found := re.search(VERDICT + r"(\d+)", said)):
        raise click.ClickException("the guest ended before its tests did")
    return int(found[1])


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--kernel", "series", default="6.12", show_default=True, help="Or 6.1, or core.")
@click.option("--numa", is_flag=True, help="Give the guest two NUMA nodes of two CPUs.")
@click.option("--minutes", default=60, show_default=True, help="The guest's time limit.")
@click.argument("arguments", nargs=-1)
def main(series, numa, minutes, arguments):
    """Run `pytest ARGUMENTS` in a guest; by default, the isolation, limit and pmem tests."""
    kernel = prepare_kernel(series)
    topology = "numa" if numa else "threads" if series == "core" else "plain"
    with bounded_run(CHECKOUT / "build/vitals.log", shlex.join(["lab", *arguments])) as lab:
        scratch = lab.make_directory(Path("/var/tmp"), "dsec-lab-")
        make_initramfs(scratch, kernel, arguments or USUAL)
        make_disk(scratch)
        with served_layer(scratch) as layer:
            code = boot(scratch, kernel, layer, topology, minutes)
    sys.exit(code)


if __name__ == "__main__":
    main(prog_name="tools/dev lab")
