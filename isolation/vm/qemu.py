"""A VM's hardware, and QEMU's arguments for it."""

import functools
import json
import os
import platform
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dsec.dsecd._native import lib
from dsec.isolation.network.addresses import SANDBOX_MAC
from libdsec.errors import Unsupported

MACHINE = "pc-q35-7.2"
MAX_LAYER_BYTES = 128 << 30
IMAGE_NODE = "image"
"""The name by which QEMU's monitor knows a full VM's disk image."""
_QEMU_BYTES = 512 << 20
# The descriptors that its arguments name, by their index in the handover.
MONITOR, PORT, TAP, KERNEL, INITRAMFS, BACKING, FIRST_DISK = range(
    lib.HANDED_FOR_QEMU, lib.HANDED_FOR_QEMU + 7
)
FIRST_SAVED_DISK = FIRST_DISK + 2
"""The disks of the saved VM that a restored one reads through its own, of which there are two."""
_UEFI = ("/usr/share/ovmf/OVMF.fd", "/usr/share/edk2/x64/OVMF.4m.fd", "/usr/share/qemu/OVMF.fd")
_KERNEL_ARGUMENTS = """
    console=ttyS0 quiet panic=-1 reboot=t swiotlb=noforce init_on_alloc=0 init_on_free=0
    transparent_hugepage=never page_reporting.page_reporting_order=4 psi=1 pci=lastbus=0
    no_timer_check nowatchdog cryptomgr.notests i8042.noaux i8042.nokbd
""".split()  # noqa: SIM905
_FLAGS_OF_THE_HOST = {
    *("hypervisor", "tsc_known_freq", "tsc_reliable", "cpuid_fault", "rep_good", "pti"),
    *("aperfmperf", "constant_tsc", "nonstop_tsc", "xtopology", "extd_apicid"),
}
"""CPU flags that Linux lists of its own accord. They are not features that a guest relies on."""


@dataclass(frozen=True)
class Hardware:
    """A VM's virtual hardware. The fields are stored in its record, and with a saved VM.

    Saved memory runs only on the hardware that it came from, except that a copy of a template may
    add the layers and disks that the template lacks.
    """

    ram_bytes: int
    cpus: int
    uses_kvm: bool
    firmware: Literal["kernel", "bios", "uefi"]
    has_aether: bool = True
    has_balloon: bool = True
    has_plain_devices: bool = False
    layer_device: Literal["pmem", "blk"] = "pmem"
    layer_sizes: Sequence[int] = ()
    disks: int = 0

    @property
    def is_micro(self) -> bool:
        return self.firmware == "kernel"

    @property
    def pmem_extents(self) -> list[tuple[int, int]]:
        """The start and the size of each layer on the pmem device."""
        if self.layer_device != "pmem":
            return []
        extents = []
        start = 0
        for size in self.layer_sizes:
            aligned = size + -size % lib.LAYER_ALIGNMENT
            extents.append((start, aligned))
            start += aligned
        return extents

    @property
    def pmem_bytes(self) -> int:
        return sum(size for _, size in self.pmem_extents)

    @property
    def max_host_bytes(self) -> int:
        """The limit on its QEMU: the guest's RAM, QEMU's own needs, and the tables that map it."""
        # The host's page tables, KVM's and its reverse maps each take 8 bytes for a page of 4 KiB.
        tables = (self.ram_bytes + self.pmem_bytes) // 128
        return self.ram_bytes + _QEMU_BYTES + tables


@functools.cache
def cpu_flags() -> frozenset[str]:
    found = re.search(r"(?m)^flags\s*:(.*)", Path("/proc/cpuinfo").read_text())
    return frozenset(found[1].split() if found else ())


def lacking_flags(needed: Sequence[str]) -> list[str]:
    """Return the CPU features among `needed` that this host lacks."""
    return sorted({*needed} - cpu_flags() - _FLAGS_OF_THE_HOST)


def has_kvm() -> bool:
    return bool(cpu_flags() & {"vmx", "svm"}) and os.path.exists("/dev/kvm")


def find_program(name: str = "qemu-system-x86_64") -> str:
    """Return the path of one of QEMU's programs. It must be in /usr, since a jail has only that."""
    if platform.machine() != "x86_64":
        raise Unsupported("VMs need an x86-64 host")
    if not (path := shutil.which(name, path="/usr/local/bin:/usr/bin")):
        raise Unsupported(f"VMs need {name}: install `qemu-system-x86` and `qemu-utils`")
    return path


def _uefi() -> str:
    for path in _UEFI:
        if os.path.exists(path):
            return path
    raise Unsupported("firmware='uefi' needs OVMF on the node: install `ovmf`")


def _fd(which: int) -> int:
    return int(lib.HANDOVER_FIRST_FD + which)


def _path(which: int) -> str:
    return f"/proc/self/fd/{_fd(which)}"


def _memory(name: str, which: int, size: int) -> str:
    return f"memory-backend-file,id={name},mem-path={_path(which)},size={size},share=on"


def _virtio(kind: str, slot: int, options: str = "") -> str:
    return f"virtio-{kind}-pci,disable-legacy=on,addr={slot // 8:x}.{slot % 8}{options}"


def _block(path: str, driver: str, **options: object) -> dict[str, object]:
    file = {"driver": "file", "filename": path, "locking": "off"}
    return {"driver": driver, "file": file, **options}


def _disk(number: int, backing: object, has_saved: bool) -> Iterator[tuple[str, str]]:
    """Describe a writable disk. A sandbox does not outlive the host, so nothing is synced."""
    if has_saved:
        yield "-add-fd", f"fd={_fd(FIRST_SAVED_DISK + number)},set={number}"
        backing = _block(f"/dev/fdset/{number}", "qcow2", backing=backing) | {"read-only": True}
    node = _block(_path(FIRST_DISK + number), "qcow2", backing=backing, discard="unmap")
    yield (
        "-blockdev",
        json.dumps(node | {"node-name": disk_node(number), "cache": {"no-flush": True}}),
    )


def disk_node(number: int) -> str:
    """Return the name by which QEMU's monitor knows a disk."""
    return f"d{number}"


def _micro_devices(hardware: Hardware, has_saved_disks: bool) -> Iterator[tuple[str, str]]:
    yield "-netdev", f"tap,id=net,fd={_fd(TAP)}"
    options = f",netdev=net,mac={SANDBOX_MAC},romfile=,guest_announce=off"
    yield "-device", _virtio("net", 4 * 8, options)
    if hardware.pmem_bytes:
        # A guest's writes are dropped. Otherwise it could make QEMU hold a copy of every layer.
        yield "-object", _memory("layers", lib.HANDED_PMEM, hardware.pmem_bytes) + ",readonly=on"
        yield "-device", _virtio("pmem", 5 * 8, ",memdev=layers")
    layers = 0 if hardware.pmem_bytes else len(hardware.layer_sizes)
    for number in range(hardware.disks + layers):  # the guest names them in this order
        if number < hardware.disks:
            yield from _disk(number, None, has_saved_disks)
        else:
            yield "-add-fd", f"fd={_fd(lib.HANDED_LAYERS + number - hardware.disks)},set={number}"
            names = {"node-name": f"d{number}", "read-only": True}
            yield "-blockdev", json.dumps(_block(f"/dev/fdset/{number}", "raw") | names)
        options = f",drive=d{number},werror=report,num-queues=1,multifunction=on"
        yield "-device", _virtio("blk", 6 * 8 + number, options)


def _full_devices(hardware: Hardware, has_saved_disks: bool) -> Iterator[tuple[str, str]]:
    if hardware.firmware == "uefi":
        yield "-bios", _uefi()
    image = _block(_path(BACKING), "qcow2", backing=None) | {"node-name": IMAGE_NODE}
    yield from _disk(0, image, has_saved_disks)
    disk, card = ("ide-hd", "e1000") if hardware.has_plain_devices else ("virtio-blk", "virtio-net")
    yield "-device", f"{disk},drive=d0,werror=report,bootindex=0"
    yield "-netdev", "user,id=net"
    yield "-device", f"{card},netdev=net,romfile="
    for device in ("VGA", "qemu-xhci", "usb-tablet", "vmgenid"):
        yield "-device", device
    if not hardware.has_plain_devices:
        yield "-device", "virtio-tablet"  # kernels for clouds have no USB


def arguments(hardware: Hardware, *, is_restored: bool, has_saved_disks: bool) -> list[str]:
    """Return QEMU's command line. With `is_restored`, QEMU waits for a saved state."""
    machine = f"{MACHINE},memory-backend=ram,mem-merge=off,dump-guest-core=off"
    memory = f"{hardware.ram_bytes}B"
    if hardware.is_micro:
        machine += ",sata=off,smbus=off"
        memory += f",slots=1,maxmem={hardware.ram_bytes + MAX_LAYER_BYTES}"
    options = [
        ("-machine", machine),
        # With a thread for each CPU, QEMU 7.2 can miss a kernel's patches to its own code.
        ("-accel", "kvm" if hardware.uses_kvm else "tcg,thread=single,tb-size=128"),
        ("-cpu", "host,vmx=off,svm=off,pmu=off" if hardware.uses_kvm else "Nehalem"),
        ("-smp", str(hardware.cpus)),
        ("-m", memory),
        ("-object", _memory("ram", lib.HANDED_RAM, hardware.ram_bytes)),
        ("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny"),
        ("-display", "none"),
        ("-serial", "stdio"),
        ("-chardev", f"socket,id=monitor,fd={_fd(MONITOR)},server=on,wait=off"),
        ("-mon", "monitor,mode=control"),
    ]
    if hardware.has_aether:
        options += [
            ("-action", "reboot=shutdown"),
            ("-chardev", f"socket,id=port,fd={_fd(PORT)},server=on,wait=off"),
            ("-device", _virtio("serial", 2 * 8, ",max_ports=2")),
            ("-device", "virtserialport,chardev=port,name=dsec"),
        ]
    if hardware.has_balloon:
        # A page that was given back may read as the template's, so no guest may count on zeros.
        reporting = ",free-page-reporting=on,deflate-on-oom=on,page-poison=off"
        options.append(("-device", _virtio("balloon", 3 * 8, reporting)))
    devices = _micro_devices if hardware.is_micro else _full_devices
    options += devices(hardware, has_saved_disks)
    if is_restored:
        options.append(("-incoming", "defer"))
    if hardware.is_micro and is_restored:
        options.append(("-option-rom", "linuxboot_dma.bin"))  # -kernel had added it
    elif hardware.is_micro:
        line = " ".join(_KERNEL_ARGUMENTS)
        if not hardware.uses_kvm:
            line += " mitigations=off"
        options += [("-kernel", _path(KERNEL)), ("-initrd", _path(INITRAMFS)), ("-append", line)]
    words = (word for option in options for word in option)
    return [find_program(), "-nodefaults", "-no-user-config", "-S", *words]
