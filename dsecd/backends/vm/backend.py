"""The backends for microVMs and full VMs: what each boots from, and how it is copied."""

import abc
import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import trio

from dsec.dsecd.backends.base import Copy, Facilities, Launch, Request, Settings
from dsec.dsecd.backends.changes import check_can_be_copied
from dsec.dsecd.backends.vm import changes, settings, sizing
from dsec.dsecd.backends.vm.default_kernel import DefaultKernel
from dsec.dsecd.backends.vm.settings import VmSettings
from dsec.dsecd.backends.vm.snapshot_sources import SnapshotSources
from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.common.single_flight import Report
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.backend import Instance, Overlay, PrepareHost, Spec, Survivor
from dsec.isolation.vm import files, qemu
from dsec.isolation.vm.machine import Machine
from dsec.isolation.vm.runtime import BootFiles, VmRuntime
from dsec.isolation.vm.snapshot_source import SnapshotSource
from dsec.lazyfs.stacks import Stack, layers_of
from dsec.lazyfs.store.catalog import Image
from libdsec.errors import Unavailable, Unsupported
from libdsec.results import from_wire

log = logging.getLogger("dsec.vms")

_DEFAULT_DISK_MB = 64 << 10


def machine_of(sandbox: Sandbox) -> Machine:
    """Return a sandbox's VM, for the operations that only VMs have."""
    if not isinstance(sandbox.instance, Machine):
        raise Unsupported("only a VM has that, and this is a container")
    return sandbox.instance


@dataclass(frozen=True)
class VmState:
    """A VM's disks, and perhaps its memory: a fork's parent's, or those of a saved VM."""

    source: SnapshotSource
    layer: Image | None = None
    """For a saved VM, the layer that holds the source. It stays mounted while the VM runs."""

    @property
    def has_processes(self) -> bool:
        return self.source.has_processes


def _state_of(request: Request) -> VmState | None:
    assert isinstance(request.state, VmState | None)
    return request.state


class VmFacilities:
    """What the two backends share: the runtime, the templates, and the rest of the node."""

    def __init__(self, node: Facilities) -> None:
        self.node = node
        kept_free = node.host.disk.kept_free
        directory = node.state.vms / node.host.role.file_prefix.removesuffix("-")
        self.runtime = VmRuntime(node.containers, directory, kept_free, node.nursery)
        self.sources = SnapshotSources(self.runtime, node.nursery)
        self.default_kernel = DefaultKernel(node)
        self._has_warned = False

    def warn_once_if_emulated(self) -> None:
        if not qemu.has_kvm() and not self._has_warned:
            self._has_warned = True
            log.warning("this host has no hardware virtualisation, so VMs are emulated, and slow")


@functools.cache
def _shared_by_both(node: Facilities) -> VmFacilities:
    return VmFacilities(node)


@dataclass(frozen=True, kw_only=True)
class _VmLaunch:
    """A VM whose files are open. Without `memory` it boots; without `disks` it gets new ones."""

    runtime: VmRuntime
    boot_files: BootFiles
    memory: SnapshotSource | None
    disks: SnapshotSource | None
    extra_disk_mb: int

    @property
    def is_emulated(self) -> bool:
        return not self.boot_files.hardware.uses_kvm

    async def start(self, spec: Spec, prepare_host: PrepareHost, deadline: float) -> Instance:
        return await self.runtime.create(
            spec,
            self.boot_files,
            memory=self.memory,
            disks=self.disks,
            prepare_host=prepare_host,
            deadline=deadline,
        )


class VmBackend(abc.ABC):
    """What microVMs and full VMs have in common. `Backend` describes the public methods."""

    can_be_saved: ClassVar[bool] = True

    def __init__(self, facilities: Facilities) -> None:
        self._facilities = _shared_by_both(facilities)
        self._config = facilities.config
        self._host = facilities.host
        self.sources = self._facilities.sources

    def is_available(self) -> bool:
        with contextlib.suppress(Unsupported):
            qemu.find_program()
            return True
        return False

    def memory_limit_within(self, stored: Settings, host_mb: int) -> int:
        return sizing.limit_within(VmSettings.from_stored(stored), host_mb)

    async def extra_layers(
        self, request: Request, deadline: float, report: Report
    ) -> tuple[Settings, list[Image]]:
        qemu.find_program()
        self._facilities.warn_once_if_emulated()
        chosen = await self._with_kernel(VmSettings.from_stored(request.settings), deadline, report)
        layers = [from_wire(Image, chosen.kernel)] if chosen.kernel else []
        state = _state_of(request)
        if state and state.layer:
            layers.append(state.layer)
        return vars(chosen), layers

    async def prepare(
        self,
        request: Request,
        images: Sequence[Image],
        stack: Stack,
        held: ExitStack,
        deadline: float,
        report: Report,
    ) -> Launch:
        """Open the VM's files, and boot a template for it if it needs one and there is none."""
        with trio.move_on_at(deadline):
            return await self._prepare(request, images, stack, held, report)
        raise Unavailable("the timeout passed while a template was booting; that goes on")

    async def _prepare(
        self,
        request: Request,
        images: Sequence[Image],
        stack: Stack,
        held: ExitStack,
        report: Report,
    ) -> Launch:
        own_layers = len(layers_of(images))
        try:
            boot_files = await run_blocking(self._open_files, request, stack, own_layers, held)
        except OSError as error:
            raise Unavailable(f"cannot open the VM's layers: {error}") from None
        state = _state_of(request)
        disks = state.source if state else None
        if state and state.has_processes:
            memory = disks
        elif self._config.vm_templates and boot_files.hardware.has_aether:
            memory, disks = await self._from_template(boot_files, stack, own_layers, disks, report)
        else:
            memory = None
        return _VmLaunch(
            runtime=self._facilities.runtime,
            boot_files=boot_files,
            memory=memory,
            disks=disks,
            extra_disk_mb=VmSettings.from_stored(request.settings).data_disk_mb or 0,
        )

    async def adopt(self, survivor: Survivor) -> Survivor | None:
        return await self._facilities.runtime.adopt(survivor)

    @contextlib.asynccontextmanager
    async def copy_for_forks(
        self, parent: Sandbox, name: str, deadline: float, report: Report, *, with_processes: bool
    ) -> AsyncIterator[Copy]:
        check_can_be_copied(parent)
        machine = machine_of(parent)
        with parent:
            async with self.sources.copy_of(machine, name, with_memory=with_processes) as source:
                yield Copy(state=VmState(source))

    def _boot_files(self, request: Request, layers: list[str]) -> BootFiles:
        """Choose the hardware for a VM with those layers' files. This blocks."""
        hardware = sizing.hardware_for(
            request,
            VmSettings.from_stored(request.settings),
            [os.path.getsize(each) for each in layers],
            has_balloon=self._config.vm_balloon,
        )
        state = _state_of(request)
        if state and state.has_processes:  # Running programs need the hardware that they had.
            if state.source.hardware.uses_kvm != hardware.uses_kvm:
                raise Unsupported("of the two nodes, only one has hardware virtualisation")
            hardware = state.source.hardware
        reclaim_after_s = self._config.vm_reclaim_after_s if hardware.has_balloon else None
        return BootFiles(hardware, layers, reclaim_after_s=reclaim_after_s)

    async def _template(self, boot_files: BootFiles, digest: str, report: Report) -> SnapshotSource:
        """Return a guest that has booted from the layer `digest`, on this hardware."""
        hardware = boot_files.hardware
        bare = dataclasses.replace(hardware, layer_sizes=(), layer_device="pmem", disks=0)
        return await self.sources.template((bare, digest), boot_files, report)

    @abc.abstractmethod
    async def _with_kernel(self, given: VmSettings, deadline: float, report: Report) -> VmSettings:
        """Return the settings with the kernel that the VM is to boot, if the node supplies it."""

    @abc.abstractmethod
    def _open_files(
        self, request: Request, stack: Stack, own_layers: int, held: ExitStack
    ) -> BootFiles:
        """Find the VM's files. This blocks.

        The stack has `own_layers` layers from the sandbox's images, and then `extra_layers`.
        """

    @abc.abstractmethod
    async def _from_template(
        self,
        boot_files: BootFiles,
        stack: Stack,
        own_layers: int,
        disks: SnapshotSource | None,
        report: Report,
    ) -> tuple[SnapshotSource | None, SnapshotSource | None]:
        """Return the sources of its memory and of its disks, given those of a parent's disks."""


class MicroVmBackend(VmBackend):
    """Runs a container image under the node's guest kernel, with its layers as devices."""

    pulls_images: ClassVar[bool] = True

    @staticmethod
    def check_arguments(args: Mapping[str, Any]) -> Settings:
        return vars(settings.of_microvm(args))

    def changes(self, sandbox: Sandbox, below: Stack) -> AbstractAsyncContextManager[Overlay]:
        return changes.overlay_of(self._facilities.node, sandbox, machine_of(sandbox), below)

    def check_has_layers(self) -> None:
        """A microVM's root always is a stack of layers."""

    async def _with_kernel(self, given: VmSettings, deadline: float, report: Report) -> VmSettings:
        if given.kernel:
            return given
        kernel = await self._facilities.default_kernel.find(deadline, report)
        return dataclasses.replace(given, kernel=vars(kernel))

    def _open_files(
        self, request: Request, stack: Stack, own_layers: int, held: ExitStack
    ) -> BootFiles:
        # A stack may end with a layer that has no digest, and that fixes its directories' metadata.
        layers = [*stack.files[:own_layers], *stack.files[len(stack.digests) :]]
        local_at = len(layers) if request.local_at is None else request.local_at
        local = self._host.images.layers.local
        layers[local_at:local_at] = [local.file(name) for name in request.local_layers]
        layers.append(stack.files[own_layers])  # the kernel's

        chosen = VmSettings.from_stored(request.settings)
        disks_mb = [request.disk_mb or _DEFAULT_DISK_MB]
        if chosen.data_disk_mb:
            disks_mb.append(chosen.data_disk_mb)
        return dataclasses.replace(
            self._boot_files(request, layers),
            kernel_layer=stack.directories[own_layers],
            disk_sizes=[size << 20 for size in disks_mb],
            data_path=chosen.data_disk_path,
        )

    async def _from_template(
        self,
        boot_files: BootFiles,
        stack: Stack,
        own_layers: int,
        disks: SnapshotSource | None,
        report: Report,
    ) -> tuple[SnapshotSource | None, SnapshotSource | None]:
        """A microVM's template has only the kernel, so it suits any layers and any disks."""
        return await self._template(boot_files, stack.digests[own_layers], report), disks


class FullVmBackend(VmBackend):
    """Boots a disk image through firmware, with whatever operating system the disk has."""

    pulls_images: ClassVar[bool] = False

    @staticmethod
    def check_arguments(args: Mapping[str, Any]) -> Settings:
        return vars(settings.of_full_vm(args))

    def changes(self, sandbox: Sandbox, below: Stack) -> AbstractAsyncContextManager[Overlay]:
        self.check_has_layers()

    def check_has_layers(self) -> NoReturn:
        raise Unsupported("a full VM has no layers, and so neither pack_diff nor verify")

    async def _with_kernel(self, given: VmSettings, deadline: float, report: Report) -> VmSettings:
        return given

    def _open_files(
        self, request: Request, stack: Stack, own_layers: int, held: ExitStack
    ) -> BootFiles:
        path = f"{files.DISK_DIRECTORY}/{files.DISK_FILE}"
        backing = files.open_in_layer(stack.directories[0], path, held)
        return dataclasses.replace(self._boot_files(request, []), backing=backing)

    async def _from_template(
        self,
        boot_files: BootFiles,
        stack: Stack,
        own_layers: int,
        disks: SnapshotSource | None,
        report: Report,
    ) -> tuple[SnapshotSource | None, SnapshotSource | None]:
        """A full VM's template has its disk mounted, so one with a parent's disk has to boot."""
        if disks:
            return None, disks
        template = await self._template(boot_files, stack.digests[0], report)
        return template, template
