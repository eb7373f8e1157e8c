"""From a create's arguments to a VM's hardware, its parts and what it starts from."""

import contextlib
import dataclasses
import logging
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import trio

from dsec.dsecd.common.single_flight import Report
from dsec.dsecd.config.node_config import Config
from dsec.dsecd.vms.seeds import Seeds
from dsec.dsecd.vms.settings import DEFAULT_DISK_MB, VmSettings
from dsec.isolation.backend import Instance, Spec
from dsec.isolation.vm import files, qemu
from dsec.isolation.vm.backend import BootFiles, VmBackend
from dsec.isolation.vm.machine import Machine
from dsec.isolation.vm.qemu import Hardware
from dsec.isolation.vm.seed import Seed
from dsec.lazyfs.stacks import Stack, layers_of
from dsec.lazyfs.store.catalog import Catalog, Image
from libdsec.errors import InvalidArgument, Unavailable, Unsupported
from libdsec.results import from_wire

log = logging.getLogger("dsec.vms")

MAX_MEMORY_MB = 512 << 10
_RAM_STEP = 256 << 20
_FOR_THE_GUEST = {"microvm": 160 << 20, "vm": 384 << 20}
_PAGE_RECORDS = 1 / 60  # the kernel's, for its own memory and for what it maps by DAX
_MB_FOR_EACH_CPU = 1024
_MOST_CPUS = 128


class VmRequest(NamedTuple):
    settings: VmSettings
    memory_mb: int
    cores: float | None
    disk_mb: int | None
    seed: Seed | None = None
    """A parent's copy, or a saved VM."""
    saved: Image | None = None
    """The layer that has the seed."""


class Start(NamedTuple):
    parts: BootFiles
    memory: Seed | None
    disks: Seed | None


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
    return min(wanted, host_cpus, _MOST_CPUS)


class Vms:
    def __init__(
        self, config: Config, backend: VmBackend, catalog: Catalog, nursery: trio.Nursery
    ) -> None:
        self.backend, self.seeds = backend, Seeds(backend, nursery)
        self._config, self._catalog = config, catalog
        self._has_warned = False

    async def with_kernel(self, wish: VmRequest) -> tuple[VmRequest, list[Image]]:
        """Also gives what its stack needs over its image and layers."""
        qemu.find_program()
        if not qemu.has_kvm() and not self._has_warned:
            self._has_warned = True
            log.warning("this host has no hardware virtualisation, so VMs are emulated, and slow")
        settings = wish.settings
        if settings.backend == "microvm" and not settings.kernel:
            kernel = await self._catalog.find(name := self._config.vm_kernel)
            if not kernel or len(kernel.layers) != 1:
                raise Unsupported(f"there is no guest kernel {name}; run `dsecctl vm prepare`")
            settings = dataclasses.replace(settings, kernel=vars(kernel))
        kernels = [from_wire(Image, settings.kernel)] if settings.kernel else []
        return wish._replace(settings=settings), [*kernels, *filter(None, [wish.saved])]

    def _hardware(self, wish: VmRequest, sizes: list[int]) -> Hardware:
        settings = wish.settings
        if wish.memory_mb > MAX_MEMORY_MB or sum(sizes) > qemu.MAX_LAYER_BYTES // 2:
            raise InvalidArgument(f"a VM can have {MAX_MEMORY_MB} MiB, and 64 GiB of layers")
        ram = wish.memory_mb << 20
        if settings.aether:  # the limit is that of its commands, as in a container
            ram += _FOR_THE_GUEST[settings.backend] + int((ram + sum(sizes)) * _PAGE_RECORDS)
        has_kvm, host_cpus = qemu.has_kvm(), len(os.sched_getaffinity(0))
        kinds: dict[str, Any] = {
            "firmware": settings.firmware,
            "layer_device": settings.layer_device,
        }
        return Hardware(
            ram_bytes=ram + -ram % (_RAM_STEP if settings.aether else 2 << 20),
            cpus=count_cpus(wish.cores, wish.memory_mb, host_cpus, uses_kvm=has_kvm),
            uses_kvm=has_kvm,
            has_aether=settings.aether,
            has_balloon=self._config.vm_balloon,
            has_plain_devices=settings.plain_devices,
            layer_sizes=(*sizes,),
            disks=1 + bool(settings.data_disk_mb),
            **kinds,
        )

    def _parts(
        self,
        wish: VmRequest,
        stack: Stack,
        own: int,
        local: Sequence[str],
        at: int | None,
        held: contextlib.ExitStack,
    ) -> BootFiles:
        """It blocks. The stack has `own` layers of the sandbox's, and then `with_kernel`'s."""
        settings, parts = wish.settings, dict[str, Any]()
        if settings.backend == "vm":
            path = f"{files.DISK_FOLDER}/{files.DISK_FILE}"
            layers, parts["backing"] = [], files.open_in_layer(stack.folders[0], path, held)
        else:
            layers = [*stack.files[:own], *stack.files[len(stack.digests) :], stack.files[own]]
            at = len(layers) - 1 if at is None else at
            layers[at:at] = local
            sizes = (wish.disk_mb or DEFAULT_DISK_MB, settings.data_disk_mb)
            parts["disk_sizes"] = [size << 20 for size in sizes if size]
            parts |= {"kernel_layer": stack.folders[own], "data_path": settings.data_disk_path}
        hardware = self._hardware(wish, [*map(os.path.getsize, layers)])
        if wish.seed and wish.seed.has_processes:
            if wish.seed.hardware.uses_kvm != hardware.uses_kvm:
                raise Unsupported("of the two nodes, only one has hardware virtualisation")
            hardware = wish.seed.hardware
        after_s = self._config.vm_reclaim_after_s if hardware.has_balloon else None
        return BootFiles(hardware, layers, reclaim_after_s=after_s, **parts)

    async def prepare(
        self,
        wish: VmRequest,
        images: Sequence[Image],
        stack: Stack,
        local: Sequence[str],
        local_at: int | None,
        held: contextlib.ExitStack,
        report: Report,
    ) -> Start:
        """It boots a template if one is needed. `held` must last until the VM has started."""
        try:
            where = (stack, own := len(layers_of(images)), local, local_at)
            parts = await trio.to_thread.run_sync(self._parts, wish, *where, held)
        except OSError as error:
            raise Unavailable(f"cannot open the VM's layers: {error}") from None
        hardware, seed = parts.hardware, wish.seed
        if seed and seed.has_processes:
            return Start(parts, seed, seed)
        if not (self._config.vm_templates and hardware.has_aether) or (
            seed and not hardware.is_micro
        ):
            return Start(parts, None, seed)
        bare = dataclasses.replace(hardware, layer_sizes=(), layer_device="pmem", disks=0)
        key = (bare, stack.digests[own if hardware.is_micro else 0])
        template = await self.seeds.template(key, parts, report)
        return Start(parts, template, seed if hardware.is_micro else template)

    async def create(
        self, spec: Spec, start: Start, settle: Callable[[Instance], None], deadline: float
    ) -> Machine:
        return await self.backend.create(spec, *start, settle, deadline)
