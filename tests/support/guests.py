"""Builds what the tests' VMs run: Debian's cloud kernel, and a whole Debian on a disk."""

import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

from dsec.tools.images import guests
from support import starter
from support.trees import write_files

_MIB, _SECTOR = 1 << 20, 512
_BOOT_MIB, _ROOT_MIB = 127, 4096
_OPTIONS = "root=LABEL=root rw console=tty0 console=ttyS0 quiet mitigations=off fsck.mode=skip"
_BOOT_FILES = {
    "syslinux.cfg": f"default a\nlabel a\nkernel /kernel\nappend initrd=/initrd {_OPTIONS}\n",
    "loader/entries/a.conf": f"linux /kernel\ninitrd /initrd\noptions {_OPTIONS}\n",
}
_LOGIN = "[Service]\nExecStart=\nExecStart=-/sbin/agetty --autologin root --noclear - linux\n"
_SYSTEM_FILES = {
    "etc/systemd/network/all.network": "[Match]\nType=ether\n[Network]\nDHCP=ipv4\n",
    "etc/systemd/system/getty@.service.d/login.conf": _LOGIN,
    "etc/systemd/system/serial-getty@.service.d/login.conf": _LOGIN,
    "etc/hosts": "127.0.0.1 localhost\n",
    "etc/resolv.conf": "nameserver 10.0.2.3\n",
}


def kernel_directory():
    """Return the directory that holds the guest kernel. It is fetched once, and then cached."""
    if not (directory := starter.CACHE / "kernel").exists():
        with guests.kernel_directory(None, None, None) as made:
            shutil.rmtree(draft := starter.CACHE / "kernel-draft", ignore_errors=True)
            shutil.copytree(made, draft, symlinks=True)
        draft.rename(directory)
    return directory


def _partition(flag, kind, start_mib, size_mib):
    """Return one entry of an MBR partition table."""
    sectors = (each * _MIB // _SECTOR for each in (start_mib, size_mib))
    return struct.pack("<B3xB3xII", flag, kind, *sectors)


def write_disk(disk):
    """Write a raw disk image of Debian, with systemd and aether. It boots by BIOS and by UEFI."""
    with tempfile.TemporaryDirectory(dir=disk.parent) as name:
        root, boot = Path(name, "root"), Path(name, "boot")
        for directory in (root, boot / "EFI/BOOT"):
            directory.mkdir(parents=True)
        subprocess.run(["tar", "-xf", starter.tarball("system"), "-C", root], check=True)
        guests.install_agent(root)
        write_files(root, _SYSTEM_FILES)
        wanted = root / "etc/systemd/system/multi-user.target.wants/systemd-networkd.service"
        wanted.symlink_to("/lib/systemd/system/systemd-networkd.service")
        write_files(boot, _BOOT_FILES)
        for pattern, target in (
            ("boot/vmlinuz-*", "kernel"),
            ("boot/initrd.img-*", "initrd"),
            ("usr/lib/systemd/boot/efi/systemd-bootx64.efi", "EFI/BOOT/BOOTX64.EFI"),
        ):
            next(root.glob(pattern)).rename(boot / target)
        table = _partition(0x80, 0xEF, 1, _BOOT_MIB) + _partition(0, 0x83, 1 + _BOOT_MIB, _ROOT_MIB)
        with disk.open("wb") as file:
            file.write(Path("/usr/lib/syslinux/mbr/mbr.bin").read_bytes().ljust(446, b"\0"))
            file.write(table.ljust(64, b"\0") + b"\x55\xaa")
            file.truncate((1 + _BOOT_MIB + _ROOT_MIB) * _MIB)
        first = _MIB // _SECTOR
        guests.run("mkfs.fat", "-F16", f"-h{first}", f"--offset={first}", disk, _BOOT_MIB << 10)
        guests.run("mcopy", "-s", "-i", f"{disk}@@{_MIB}", *boot.iterdir(), "::")
        guests.run("syslinux", "--offset", _MIB, "--install", disk)
        layout = f"offset={(1 + _BOOT_MIB) * _MIB},nodiscard,assume_storage_prezeroed=1"
        guests.run("mkfs.ext4", "-qF", "-Lroot", "-E", layout, "-d", root, disk, f"{_ROOT_MIB}M")


if __name__ == "__main__":
    kernel_directory()
