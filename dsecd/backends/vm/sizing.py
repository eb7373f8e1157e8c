"""Chooses a VM's hardware from its limits."""

import bisect
import math
import os
from collections.abc import Sequence

from dsec.dsecd.backends.base import Request
from dsec.dsecd.backends.vm.settings import VmSettings
from dsec.isolation.vm import qemu
from dsec.isolation.vm.qemu import Hardware
from libdsec.errors import InvalidArgument

MAX_MEMORY_MB = 512 << 10
_RAM_STEP = 256 << 20
"""RAM is rounded up to this, so that VMs of about the same size share a template."""
_FOR_THE_GUEST = {"microvm": 160 << 20, "vm": 384 << 20}
_PAGE_RECORDS = 1 / 60
"""The share that the guest's kernel takes to describe its RAM, and the layers that it maps."""
_MB_FOR_EACH_CPU = 1024
_MAX_CPUS = 128
_ASSUMED_LAYER_BYTES = 16 << 30
"""A default limit is chosen before the layers are known, so it leaves room for large ones."""


def count_cpus(cores_limit: float | None, memory_mb: int, host_cpus: int, *, uses_kvm: bool) -> int:
    """Give a guest as many CPUs as its CPU limit needs, or else as many as suit its memory.

    An emulated guest's CPUs all share one thread of the host, so a second would only slow it.
    """
    if cores_limit:
        wanted = math.ceil(cores_limit)
    elif uses_kvm:
        wanted = max(1, round(memory_mb / _MB_FOR_EACH_CPU))
    else:
        wanted = 1
    return min(wanted, host_cpus, _MAX_CPUS)


def _ram_bytes(settings: VmSettings, memory_mb: int, layer_bytes: int) -> int:
    """With an aether, the limit is that of its commands, so the guest's kernel needs more."""
    ram = memory_mb << 20
    step = 2 << 20
    if settings.aether:
        ram += _FOR_THE_GUEST[settings.backend] + int((ram + layer_bytes) * _PAGE_RECORDS)
        step = _RAM_STEP
    return ram + -ram % step


def limit_within(settings: VmSettings, host_mb: int) -> int:
    """Return the largest memory limit with which the guest and its QEMU take at most `host_mb`."""

    def host_bytes(memory_mb: int) -> int:
        return Hardware(
            ram_bytes=_ram_bytes(settings, memory_mb, _ASSUMED_LAYER_BYTES),
            cpus=1,
            uses_kvm=True,
            firmware=settings.firmware,
            layer_sizes=(_ASSUMED_LAYER_BYTES,),
        ).max_host_bytes

    limits_mb = range(0, MAX_MEMORY_MB + 1, _RAM_STEP >> 20)
    fitting = bisect.bisect_right(limits_mb, host_mb << 20, key=host_bytes)
    return limits_mb[max(0, fitting - 1)]


def hardware_for(
    request: Request, settings: VmSettings, layer_sizes: Sequence[int], *, has_balloon: bool
) -> Hardware:
    """Return the hardware of a VM that boots, or starts from a template."""
    if request.memory_mb > MAX_MEMORY_MB or sum(layer_sizes) > qemu.MAX_LAYER_BYTES // 2:
        raise InvalidArgument(f"a VM can have {MAX_MEMORY_MB} MiB, and 64 GiB of layers")
    has_kvm = qemu.has_kvm()
    host_cpus = len(os.sched_getaffinity(0))
    return Hardware(
        ram_bytes=_ram_bytes(settings, request.memory_mb, sum(layer_sizes)),
        cpus=count_cpus(request.cores, request.memory_mb, host_cpus, uses_kvm=has_kvm),
        uses_kvm=has_kvm,
        firmware=settings.firmware,
        has_aether=settings.aether,
        has_balloon=has_balloon,
        has_plain_devices=settings.plain_devices,
        layer_device=settings.layer_device,
        layer_sizes=tuple(layer_sizes),
        disks=2 if settings.data_disk_mb else 1,
    )
