"""The lab's guest with a whole Debian, in which DSec is installed as docs/operations.md says.

The slow steps of that page run on the host, in a chroot. `under_systemd.py` does the last one.
"""

import os
import re
import shutil
import subprocess
import zlib
from pathlib import Path

import click

from dsec.tools.images import bootstrap
from lab import qemu
from lab.kernels import KERNELS, run
from lab.stores import fill_store
from support import starter
from support.trees import write_files

CHECKOUT = Path(__file__).resolve().parents[2]
SUITES = {"12": "bookworm", "13": "trixie"}
RELEASE = "f7f0559"
SYSTEM = "systemd-sysv dbus udev systemd-coredump needrestart sudo kmod linux-image-cloud-amd64"
FOR_THE_TESTS = "iproute2 nftables curl openssl"
_STORE = "var/lib/dsec/store"
_HOSTS_SETTINGS = ("/etc/resolv.conf", "/etc/hosts", "/etc/ssl/certs", "/etc/pip.conf")
_UNIT = """[Unit]
After=multi-user.target
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate

[Service]
ExecStart=/bin/sh /root/job
StandardOutput=append:/dev/ttyS0
"""


def documented_steps():
    """Return the commands with which the manual installs a node."""
    page = (CHECKOUT / "docs/operations.md").read_text()
    block = re.search(r"(?s)## Installing.*?```sh\n(.*?)```", page)[1]
    return block.replace("\\\n", "").splitlines()


def base_system(suite):
    """Return the archive of a Debian that has the manual's packages. It is built once."""
    packages = documented_steps()[0].removeprefix("sudo apt install ")
    packages = ",".join(f"{packages} {SYSTEM} {FOR_THE_TESTS}".split())
    archive = KERNELS / f"{suite}-{zlib.crc32(packages.encode()):x}.tar"
    if not archive.exists():
        click.echo(f"Building a root of Debian {suite}", err=True)
        KERNELS.mkdir(parents=True, exist_ok=True)
        draft = KERNELS / f"{suite}-draft.tar"
        bootstrap.build_root(draft, lambda progress: None, suite=suite, include=[packages])
        draft.rename(archive)
    return archive


def in_chroot(root, script):
    """Run a script in the root's copy of the checkout, with the host's settings for the network."""
    shared = {each: each for each in (*_HOSTS_SETTINGS, "/dev", "/proc") if os.path.exists(each)}
    shared[KERNELS / "pip-cache"] = "/root/.cache/pip"
    for directory in (KERNELS / "pip-cache", root / "root/.cache/pip"):
        directory.mkdir(parents=True, exist_ok=True)
    (root / "etc/pip.conf").touch()
    mounts = 'while [ "$1" != -- ]; do mount --rbind "$1" "$2"; shift 2; done; shift; exec "$@"'
    command = ["unshare", "--mount", "sh", "-ec", mounts, "sh"]
    for source, target in shared.items():
        command += [source, f"{root}{target}"]
    command += ["--", "/usr/sbin/chroot", root, "sh", "-ec", f"cd /root/dsec; {script}"]
    env = os.environ | {"PATH": "/usr/sbin:/usr/bin", "HOME": "/root", "TMPDIR": "/tmp"}
    subprocess.run(command, env=env | {"PIP_QUIET": "2"}, check=True)


def _extract(directory, *command):
    """Extract the tar archive that a command writes into a new directory."""
    directory.mkdir(parents=True)
    archive = subprocess.check_output(command, cwd=CHECKOUT)
    subprocess.run(["tar", "--extract", "-C", directory], input=archive, check=True)


def install_dsec(root):
    files = "git ls-files -z --cached --others --exclude-standard | tar -c --null -T -"
    _extract(root / "root/dsec", "sh", "-c", files)
    in_chroot(root, documented_steps()[1].replace("sudo ", ""))
    pinned = "--constraint requirements-dev.txt pytest pytest-timeout hypothesis pyyaml requests"
    in_chroot(root, f"/opt/dsec/bin/pip install {pinned}")
    cache = root / "root/dsec" / starter.CACHE.relative_to(CHECKOUT)
    cache.mkdir(parents=True)
    run("cp", starter.tarball(), cache)


def build_wheels(root):
    """Build the last release and this checkout, for a test of the upgrade from one to the other."""
    _extract(root / "root/release", "git", "archive", RELEASE)
    run("cp", shutil.which("busybox"), root / "usr/bin")  # for a small image
    for name in ("release", "dsec"):
        wheel = f"wheel --no-deps --wheel-dir /root/wheels/{name} /root/{name}"
        in_chroot(root, f"/opt/dsec/bin/pip {wheel}")


def add_job(root, arguments):
    """Have the system run the tests once it has booted, from a unit that is not delegated."""
    files = {
        "root/job": qemu.job("/opt/dsec/bin/python", "/root/dsec", f"/{_STORE}", arguments),
        "etc/systemd/system/lab.service": _UNIT,
        "etc/needrestart/conf.d/lab.conf": "$nrconf{override_rc}{qr(^lab\\.service$)} = 0;\n",
        "etc/hosts": "127.0.0.1 localhost lab\n",
        "etc/hostname": "lab\n",
    }
    write_files(root, files)


def run_tests(scratch, version, minutes, arguments, *, with_release):
    """Run `pytest ARGUMENTS` on that version of Debian, and return its exit code."""
    root = scratch / "root"
    root.mkdir()
    run("tar", "--extract", "--file", base_system(SUITES[version]), "-C", root)
    click.echo("Installing DSec into it", err=True)
    install_dsec(root)
    if with_release:
        build_wheels(root)
    fill_store(scratch, root / _STORE)
    add_job(root, arguments)
    layout = "nodiscard,assume_storage_prezeroed=1"
    run("mkfs.ext4", "-q", "-E", layout, "-d", root, scratch / "disk.img", "32G")
    [kernel] = root.glob("boot/vmlinuz-*")
    [initrd] = root.glob("boot/initrd.img-*")
    words = "root=/dev/vda rw fsck.mode=skip systemd.show_status=no systemd.wants=lab.service"
    words += " systemd.mask=serial-getty@ttyS0.service"
    options = ["-kernel", kernel, "-initrd", initrd, "-append", f"{qemu.KERNEL_OPTIONS} {words}"]
    return qemu.boot(options + qemu.disk_options(scratch / "disk.img"), "plain", minutes)
