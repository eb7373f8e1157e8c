"""Prepares the lab's kernels: Debian's own, and one that is built with core scheduling."""

import lzma
import os
import re
import shutil
import subprocess
import tempfile
import zlib
from pathlib import Path

import click

from dsec.tools.images import guests

KERNELS = Path(__file__).resolve().parents[2] / "build/lab"
MODULES = "virtio_pci virtio_blk 9pnet_virtio 9p crc32c_generic ext4 quota_v2 loop erofs overlay"
MODULES += " fuse virtio_pmem nd_pmem veth nf_tables nft_fib_inet nft_tproxy nft_reject_inet"
MODULES += " nft_log nfnetlink_log nft_limit tun kvm_amd kvm_intel"
SOURCE = "linux-source-6.12"
OPTIONS = Path(__file__).with_name("core.config")


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def build_kernel():
    """Build a kernel with core scheduling from Debian's source, and return its directory.

    The source tree is kept, so that a change of options builds only what it touches.
    """
    directory, tree = KERNELS / f"core-{zlib.crc32(OPTIONS.read_bytes()):x}", KERNELS / SOURCE
    if (directory / "kernel").exists():
        return directory
    click.echo(f"Building {SOURCE} with core scheduling, which takes a while", err=True)
    KERNELS.mkdir(parents=True, exist_ok=True)
    if not tree.exists():
        with tempfile.TemporaryDirectory(dir=KERNELS) as name:
            guests.unpack_package(SOURCE, (scratch := Path(name)) / "root")
            run("tar", "-xf", scratch / f"root/usr/src/{SOURCE}.tar.xz", "-C", scratch)
            (scratch / SOURCE).rename(tree)
    wanted = [f"CONFIG_{name}=y" for name in OPTIONS.read_text().split()]
    (tree / "wanted.config").write_text("\n".join([*wanted, ""]))
    run("make", "allnoconfig", "KCONFIG_ALLCONFIG=wanted.config", cwd=tree)
    if missing := {*wanted} - {*(tree / ".config").read_text().split()}:
        raise click.ClickException(f"the kernel did not take {sorted(missing)}")
    run("make", f"-j{len(os.sched_getaffinity(0))}", "bzImage", cwd=tree)
    (directory / "modules").mkdir(parents=True, exist_ok=True)
    shutil.copy(tree / "arch/x86/boot/bzImage", directory / "kernel")
    return directory


def prepare_kernel(series):
    """Return a directory with a kernel, and with its modules numbered in the order to load them."""
    if series == "core":
        return build_kernel()
    package = guests.newest_package(rf"linux-image-{re.escape(series)}\.[-+.0-9deb]+-amd64")
    directory = KERNELS / f"{package}-{zlib.crc32(MODULES.encode()):x}"
    release = package.removeprefix("linux-image-")
    if directory.exists():
        return directory
    click.echo(f"Fetching {package}; it is unpacked, and not installed", err=True)
    KERNELS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=KERNELS) as name:
        scratch = Path(name)
        guests.unpack_package(package, scratch / "root")
        if not (scratch / "root/lib").exists():
            (scratch / "root/lib").symlink_to("usr/lib")
        needed = guests.boot_modules(scratch / "root", release, MODULES.split())
        (scratch / "ready/modules").mkdir(parents=True)
        for number, path in enumerate(needed):
            data = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
            (scratch / f"ready/modules/{number:02}-{path.name.split('.')[0]}").write_bytes(data)
        shutil.copy(scratch / f"root/boot/vmlinuz-{release}", scratch / "ready/kernel")
        (scratch / "ready").rename(directory)
    return directory
