"""Creates and adopts VMs. Most start as a copy of a template: a guest that has booted and waits."""

import contextlib
import dataclasses
import errno
import math
import os
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import trio

from dsec.dsecd._native import SHIM, lib
from dsec.dsecd.common.blocking import run_blocking
from dsec.isolation import aether_frames as frames
from dsec.isolation import seccomp
from dsec.isolation.backend import Limits, PrepareHost, Spec, Survivor, VmmOptions
from dsec.isolation.container import ContainerRuntime
from dsec.isolation.container_instance import Container
from dsec.isolation.plan import Action
from dsec.isolation.start_errors import image_error, setup_error
from dsec.isolation.vm import files, host_support
from dsec.isolation.vm.channel import ActionFailed, PortClosed
from dsec.isolation.vm.guest import Guest
from dsec.isolation.vm.guest_plan import GuestPlanner
from dsec.isolation.vm.machine import Machine
from dsec.isolation.vm.monitor import QemuError
from dsec.isolation.vm.process import CONSOLE_STREAM
from dsec.isolation.vm.qemu import Hardware
from dsec.isolation.vm.record import RECORD_FILE, VmRecord
from dsec.isolation.vm.runner import JailFiles, Runner
from dsec.isolation.vm.snapshot_source import MEMORY_FILE, STATE_FILE, SnapshotSource, disk_name
from libdsec.errors import (
    DSecError,
    InvalidArgument,
    NoCapacity,
    SandboxEnded,
    Unavailable,
    Unsupported,
)
from libdsec.versions import check_version

BOOT_TIMEOUT_S = 600
_QEMU_THREADS = 512
_QEMU_CORES = 0.25
"""What QEMU may use beyond the guest's CPU limit."""


@dataclass(frozen=True)
class BootFiles:
    """The hardware and the files that a VM is made of. The paths must last until it has started."""

    hardware: Hardware
    layers: Sequence[str] = ()
    """The files of a microVM's layers, lowest first, and then that of the kernel's layer."""
    kernel_layer: str | None = None
    """The directory where the kernel's layer is mounted."""
    backing: str | None = None
    """A full VM's disk image, which it only reads."""
    disk_sizes: Sequence[int] = ()
    data_path: str = ""
    """Where the guest mounts its second disk."""
    reclaim_after_s: float | None = None


class VmRuntime:
    """Starts a node's VMs and their templates, and adopts the VMs of an earlier daemon.

    A VM is copied or suspended only if that leaves `kept_free` bytes free on the node's disk.
    """

    def __init__(
        self, containers: ContainerRuntime, directory: Path, kept_free: float, nursery: trio.Nursery
    ) -> None:
        self.directory = directory
        self._containers = containers
        self._kept_free = kept_free
        self._nursery = nursery
        self._shim: Path | None = None

    async def adopt(self, survivor: Survivor) -> Survivor | None:
        """Take over the VM in a surviving jail. One that had not yet started is destroyed."""
        jail = survivor.instance
        assert isinstance(jail, Container)
        record_file = jail.directory / RECORD_FILE
        if not record_file.exists():
            await jail.destroy()
            return None
        idle_s = max(0, time.time() - record_file.stat().st_mtime)
        record = VmRecord.read(jail.directory)
        guest = Guest(
            jail,
            record.hardware,
            record.jail_files,
            kept_free=self._kept_free,
            nursery=self._nursery,
            is_adopted=True,
        )
        return Survivor(Machine(guest, record.network_slot), idle_s, survivor.was_frozen)

    async def make_template(self, boot_files: BootFiles, directory: Path) -> SnapshotSource:
        """Boot a guest, and save it in `directory`. A microVM's template has no layers or disks."""
        if boot_files.hardware.is_micro:
            bare = dataclasses.replace(boot_files.hardware, layer_sizes=(), disks=0)
            boot_files = BootFiles(bare, kernel_layer=boot_files.kernel_layer)
        hardware = boot_files.hardware
        spec = Spec(
            id=self._containers.role.new_name("template"),
            layers=(),
            limits=Limits(memory_bytes=0, cpu_cores=None, pids=0, shm_bytes=0, disk_bytes=None),
            qos="latency_sensitive",
            hostname="template",
            user="",
            workdir="",
        )
        jail, jail_files = await self._start_jail(spec, boot_files, None, lambda new: None)
        runner = Runner(jail, hardware, jail_files, self._kept_free, self._nursery)
        async with _starting(runner, math.inf, agent_has_used_it=False):
            await run_blocking(self._write_disks, boot_files, runner.directory)
            await runner.boot(boot_files.kernel_layer)
            await runner.channel.start(GuestPlanner(hardware).quiesce()).wait()
            await runner.call("stop")
            await runner.save(directory, is_whole=True)
            await runner.copy_disks(runner.directory, directory)
        await runner.destroy()
        return SnapshotSource(directory, hardware, is_template=True)

    async def create(
        self,
        spec: Spec,
        boot_files: BootFiles,
        *,
        memory: SnapshotSource | None,
        disks: SnapshotSource | None,
        prepare_host: PrepareHost,
        deadline: float,
    ) -> Machine:
        """Start a VM. Without `memory` it boots, and without `disks` it gets new ones.

        If the memory holds running processes, they stay frozen until `aether.set_paused(False)`.
        """
        hardware = boot_files.hardware
        jail, jail_files = await self._start_jail(spec, boot_files, memory, prepare_host)
        guest = Guest(jail, hardware, jail_files, kept_free=self._kept_free, nursery=self._nursery)
        machine = Machine(guest)
        runner = guest.runner
        agent_has_used_it = disks is not None and not disks.is_template
        async with _starting(runner, deadline, agent_has_used_it=agent_has_used_it):
            if disks and jail_files.saved_disks:
                await run_blocking(self._write_disks_over, disks, runner.directory)
            elif disks:
                await runner.copy_disks(disks.directory, runner.directory)
            else:
                await run_blocking(self._write_disks, boot_files, runner.directory)

            if memory and memory.has_processes:
                await _continue_copy(guest, memory, spec.hostname)
            else:
                if memory:
                    await runner.load(memory.directory / STATE_FILE, None, None)
                else:
                    await runner.boot(boot_files.kernel_layer)
                if hardware.has_aether:
                    await _launch_aether(guest, spec, boot_files)
                else:
                    await guest.resume(None)
            machine.write_record()
        return machine

    def _readable_shim(self) -> Path:
        """Return a copy of the shim that QEMU's user may read, however DSec was installed."""
        if self._shim is None:
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            shim = self.directory / SHIM.name
            shim.unlink(missing_ok=True)
            shim.write_bytes(SHIM.read_bytes())
            shim.chmod(0o555)
            self._shim = shim
        return self._shim

    async def _start_jail(
        self,
        spec: Spec,
        boot_files: BootFiles,
        memory: SnapshotSource | None,
        prepare_host: PrepareHost,
    ) -> tuple[Container, JailFiles]:
        jail_files = JailFiles(
            layers=len(boot_files.layers),
            has_backing=bool(boot_files.backing),
            has_base=memory is not None,
            is_paged=memory is not None and memory.is_paged,
            saved_disks=boot_files.hardware.disks if memory and memory.is_paged else 0,
        )
        if jail_files.is_paged and not os.path.exists("/dev/userfaultfd"):
            raise Unsupported("restoring a saved VM needs /dev/userfaultfd, of Linux 6.1 or later")
        paths = list(boot_files.layers)
        if boot_files.backing:
            paths.append(boot_files.backing)
        if memory:
            names = map(disk_name, range(jail_files.saved_disks))
            paths += [str(memory.directory / name) for name in names]
            paths.append(str(memory.directory / MEMORY_FILE))
        limits = Limits(
            memory_bytes=boot_files.hardware.max_host_bytes,
            cpu_cores=spec.limits.cpu_cores and spec.limits.cpu_cores + _QEMU_CORES,
            pids=_QEMU_THREADS,
            shm_bytes=1 << 20,
            disk_bytes=None,
        )
        options = VmmOptions(str(self._readable_shim()), tuple(paths), boot_files.hardware.uses_kvm)
        jail_spec = dataclasses.replace(
            spec, layers=(), limits=limits, user="0", workdir="/", qemu=options
        )
        return await self._containers.create(jail_spec, prepare_host), jail_files

    def _write_disks_over(self, saved: SnapshotSource, directory: Path) -> None:
        """Write blank disks, through which a VM reads those of a saved one. This blocks."""
        for name in map(disk_name, range(saved.hardware.disks)):
            size = files.claimed_size(saved.directory / name)
            (directory / name).write_bytes(files.empty_disk(size, self.directory, has_ext4=False))

    def _write_disks(self, boot_files: BootFiles, directory: Path) -> None:
        """Write a VM's new, empty disks. This blocks."""
        backing = boot_files.backing
        sizes = [files.size_of_disk(backing)] if backing else boot_files.disk_sizes
        for number, size in enumerate(sizes):
            data = files.empty_disk(size, self.directory, has_ext4=not backing)
            (directory / disk_name(number)).write_bytes(data)


@contextlib.asynccontextmanager
async def _starting(
    runner: Runner, deadline: float, *, agent_has_used_it: bool
) -> AsyncIterator[None]:
    """Give a VM's start a timeout. If it fails, destroy the VM and raise an error for the caller.

    An agent can spoil a guest, so the failure of one that an agent has used is that agent's fault.
    """

    def failure(message: str, *, is_the_guests: bool) -> DSecError:
        if agent_has_used_it and is_the_guests:
            return SandboxEnded(message, "guest_broken", "agent")
        return Unavailable(message)

    boot_deadline = trio.current_time() + BOOT_TIMEOUT_S
    try:
        try:
            with trio.move_on_at(min(deadline, boot_deadline)):
                yield
                return
        except ActionFailed as error:
            message = f"in the guest, {error}"
            if error.action[0] in ("mount-device", "open") and error.errno == errno.ENOTDIR:
                raise InvalidArgument(message) from None
            of_the_image = image_error(error.action, error.errno, message)
            raise of_the_image or failure(message, is_the_guests=True) from None
        except (QemuError, PortClosed, OSError, frames.BadFrame) as error:
            ending = await runner.end_after(error)
            message = f"the VM did not start: {ending.detail}"
            if getattr(error, "errno", 0) == errno.ENOSPC:
                raise NoCapacity(message) from None
            is_the_guests = ending.fault == "agent" or isinstance(error, frames.BadFrame)
            is_agents = agent_has_used_it and is_the_guests
            if not is_agents and (lasting := host_support.error_for(ending.detail or "")):
                raise lasting from None
            raise failure(message, is_the_guests=is_the_guests) from None
        console = await runner.process.output_tail(CONSOLE_STREAM) if runner.process else None
        message = f"the VM was not ready in time; its console says {console!r}"
        if not runner.hardware.is_micro:
            message += ". If its disk has no aether, say aether=False"
        raise failure(message, is_the_guests=boot_deadline < deadline)
    except BaseException:
        await runner.destroy()
        raise


async def _continue_copy(guest: Guest, memory: SnapshotSource, hostname: str) -> None:
    """Load the memory of another sandbox, whose aether is running already, and resume the guest."""
    nonce = os.urandom(lib.PACKET_NONCE_SIZE)
    await guest.runner.load(memory.directory / STATE_FILE, None, nonce)
    await guest.resume(nonce, *guest.planner.rename(hostname))
    if memory.is_paged and guest.hardware.has_aether:
        # The guest waited for pages from the store before it set its clock, so that is behind.
        await guest.run(guest.planner.refresh())


async def _launch_aether(guest: Guest, spec: Spec, boot_files: BootFiles) -> None:
    """Start aether in a guest that has only booted, and wait until it is ready."""
    planner = guest.planner
    actions = [
        *planner.reclaim(boot_files.reclaim_after_s),
        *planner.launch(spec, boot_files.data_path),
    ]
    no_key = bytes(seccomp.KEY_SIZE)
    guest.aether.send(frames.setup(no_key, spec.user.encode(), spec.workdir.encode()))
    await guest.resume(None, *actions)
    await _await_ready(guest, spec, planner.refresh() + actions)


async def _await_ready(guest: Guest, spec: Spec, actions: list[Action]) -> None:
    while (received := await guest.aether.receive()) is not None:
        for kind, _, payload in received:
            if kind == lib.FRAME_READY:
                return
            if kind == lib.FRAME_ACTION_FAILED:
                index, number = frames.parse_pair(payload)
                raise ActionFailed(actions[min(index, len(actions) - 1)], number & 0xFFF)
            if kind == lib.FRAME_REFUSED:
                raise setup_error(spec, *frames.parse_pair(payload))
            if kind == lib.FRAME_HELLO:
                check_version(
                    "the guest's aether",
                    found=frames.parse_hello(payload).version,
                    supported=lib.AETHER_VERSION,
                    remedy="upgrade the node",
                )
    raise PortClosed("the guest's port has closed")
