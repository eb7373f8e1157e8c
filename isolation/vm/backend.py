"""The backend for VMs. Most start as a copy of a template: a guest that has booted, and waits."""

import contextlib
import dataclasses
import errno
import os
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import trio

from dsec.dsecd._native import SHIM, lib
from dsec.isolation import aether_frames as frames
from dsec.isolation import seccomp
from dsec.isolation.backend import Limits, PrepareHost, Spec, Survivor, VmmOptions
from dsec.isolation.container import ContainerRuntime
from dsec.isolation.container_instance import Container
from dsec.isolation.plan import Action
from dsec.isolation.start_errors import image_error, setup_error
from dsec.isolation.vm import files, seed
from dsec.isolation.vm.channel import ActionFailed, PortClosed
from dsec.isolation.vm.guest_plan import GuestPlanner
from dsec.isolation.vm.machine import RECORD, Machine
from dsec.isolation.vm.monitor import QemuError
from dsec.isolation.vm.qemu import Hardware
from dsec.isolation.vm.runner import Held, Runner
from dsec.isolation.vm.seed import Seed
from libdsec.errors import (
    DSecError,
    InvalidArgument,
    NoCapacity,
    SandboxEnded,
    Unavailable,
    Unsupported,
)

BOOT_TIMEOUT_S = 600
_QEMU_THREADS, _QEMU_CORES = 512, 0.25


@dataclass(frozen=True)
class BootFiles:
    """What a VM is made of. The paths must last until it has started."""

    hardware: Hardware
    layers: Sequence[str] = ()
    """Their files, lowest first, and then the kernel's."""
    kernel_layer: str | None = None
    """Where that is mounted."""
    backing: str | None = None
    disk_sizes: Sequence[int] = ()
    data_path: str = ""
    reclaim_after_s: float | None = None


class VmRuntime:
    def __init__(
        self, containers: ContainerRuntime, folder: Path, kept_free: float, nursery: trio.Nursery
    ) -> None:
        self._containers, self.folder, self._nursery = containers, folder, nursery
        self._kept_free = kept_free
        self._shim: Path | None = None

    async def adopt(self, survivor: Survivor) -> Survivor | None:
        """Take over the VM in a surviving jail. One that had not yet started is destroyed."""
        jail = survivor.instance
        assert isinstance(jail, Container)
        record = jail.folder / RECORD
        if not record.exists():
            await jail.destroy()
            return None
        idle_s = max(0, time.time() - record.stat().st_mtime)
        machine = Machine.adopt(jail, self._kept_free, self._nursery)
        return Survivor(machine, idle_s, survivor.was_frozen)

    def _room(self, hardware: Hardware, held: Sequence[str]) -> VmmOptions:
        if self._shim is None:  # a copy, which QEMU's user may read however DSec was installed
            self.folder.mkdir(mode=0o700, exist_ok=True)
            (shim := self.folder / SHIM.name).unlink(missing_ok=True)
            shim.write_bytes(SHIM.read_bytes())
            shim.chmod(0o555)
            self._shim = shim
        return VmmOptions(str(self._shim), held, hardware.uses_kvm)

    async def _start_jail(
        self, spec: Spec, parts: BootFiles, base: Seed | None, prepare_host: PrepareHost
    ) -> tuple[Container, Held]:
        is_paged = bool(base and base.is_paged)
        if is_paged and not os.path.exists("/dev/userfaultfd"):
            raise Unsupported("restoring a saved VM needs /dev/userfaultfd, of Linux 6.1 or later")
        paths = [*parts.layers, *filter(None, [parts.backing, base and base.folder / seed.MEMORY])]
        cores = spec.limits.cpu_cores and spec.limits.cpu_cores + _QEMU_CORES
        outer = dataclasses.replace(
            spec,
            layers=[],
            limits=Limits(parts.hardware.most_host_bytes, cores, _QEMU_THREADS, 1 << 20, None),
            user="0",
            workdir="/",
            qemu=self._room(parts.hardware, [*map(str, paths)]),
        )
        held = Held(len(parts.layers), bool(parts.backing), bool(base), is_paged)
        return await self._containers.create(outer, prepare_host), held

    def _write_disks(self, parts: BootFiles, folder: Path) -> None:
        sizes = [files.size_of_disk(parts.backing)] if parts.backing else parts.disk_sizes
        for number, size in enumerate(sizes):
            data = files.empty_disk(size, self.folder, has_ext4=not parts.backing)
            (folder / seed.disk_name(number)).write_bytes(data)

    @contextlib.asynccontextmanager
    async def _starting(
        self, runner: Runner, deadline: float, *, is_used: bool
    ) -> AsyncIterator[None]:
        """If the block fails, nothing is left. A guest that `is_used` may have been spoiled."""

        def failure(message: str, *, is_the_guests: bool) -> DSecError:
            if is_used and is_the_guests:
                return SandboxEnded(message, "guest_broken", "agent")
            return Unavailable(message)

        give_up = trio.current_time() + BOOT_TIMEOUT_S
        try:
            try:
                with trio.move_on_at(min(deadline, give_up)):
                    yield
                    return
            except ActionFailed as error:
                message = f"in the guest, {error}"
                if error.step[0] in ("mount-device", "open") and error.errno == errno.ENOTDIR:
                    raise InvalidArgument(message) from None
                theirs = image_error(error.step, error.errno, message)
                raise theirs or failure(message, is_the_guests=True) from None
            except (QemuError, PortClosed, OSError, RuntimeError, frames.BadFrame) as error:
                ending = await runner.explain(error)
                message = f"the VM did not start: {ending.detail}"
                if getattr(error, "errno", 0) == errno.ENOSPC:
                    raise NoCapacity(message) from None
                is_the_guests = ending.fault == "agent" or isinstance(error, frames.BadFrame)
                raise failure(message, is_the_guests=is_the_guests) from None
            said = runner.process and await runner.process.output_tail(0)
            hint = (
                "" if runner.hardware.is_micro else ". If its disk has no aether, say aether=False"
            )
            message = f"the VM was not ready in time; its console says {said!r}{hint}"
            raise failure(message, is_the_guests=give_up < deadline)
        except BaseException:
            await runner.destroy()
            raise

    async def make_template(self, parts: BootFiles, folder: Path) -> Seed:
        """A microVM's has neither layers nor disks."""
        if parts.hardware.is_micro:
            bare = dataclasses.replace(parts.hardware, layer_sizes=(), disks=0)
            parts = BootFiles(bare, kernel_layer=parts.kernel_layer)
        name, limits = f"template-{secrets.token_hex(8)}", Limits(0, None, 0, 0, None)
        spec = Spec(
            id=name,
            layers=[],
            limits=limits,
            qos="latency_sensitive",
            hostname="template",
            user="",
            workdir="",
        )
        jail, held = await self._start_jail(spec, parts, None, lambda new: None)
        runner = Runner(jail, parts.hardware, held, self._kept_free, self._nursery)
        async with self._starting(runner, float("inf"), is_used=False):
            await trio.to_thread.run_sync(self._write_disks, parts, runner.folder)
            await runner.boot(parts.kernel_layer)
            await runner.channel.start(GuestPlanner(parts.hardware).hush()).wait()
            await runner.call("stop")
            await runner.save(folder, is_whole=True)
            await runner.copy_disks(runner.folder, folder)
        await runner.destroy()
        return Seed(folder, parts.hardware, is_template=True)

    async def create(
        self,
        spec: Spec,
        parts: BootFiles,
        base: Seed | None,
        disks: Seed | None,
        prepare_host: PrepareHost,
        deadline: float,
    ) -> Machine:
        """It has the memory of `base`, or else it boots; and the disks of `disks`, or new ones.

        A copy of running processes stays still until `aether.set_paused(False)`.
        """
        jail, held = await self._start_jail(spec, parts, base, prepare_host)
        machine = Machine(jail, parts.hardware, held, self._kept_free, self._nursery)
        runner, planner = machine.runner, machine.planner
        async with self._starting(runner, deadline, is_used=bool(disks and not disks.is_template)):
            if disks:
                await runner.copy_disks(disks.folder, runner.folder)
            else:
                await trio.to_thread.run_sync(self._write_disks, parts, runner.folder)
            nonce = os.urandom(lib.PACKET_NONCE_SIZE) if base and base.has_processes else None
            if base:
                await runner.load(base.folder / seed.STATE, None, nonce)
            else:
                await runner.boot(parts.kernel_layer)
            if base and base.has_processes:
                await machine.go_on(nonce, *planner.rename(spec.hostname))
                if (
                    base.is_paged and parts.hardware.has_aether
                ):  # its clock has waited for the store
                    await machine.run(planner.refresh())
            elif parts.hardware.has_aether:
                steps = planner.reclaim(parts.reclaim_after_s) + planner.launch(
                    spec, parts.data_path
                )
                user, workdir = spec.user.encode(), spec.workdir.encode()
                machine.aether.send(frames.setup(bytes(seccomp.KEY_SIZE), user, workdir))
                await machine.go_on(None, *steps)
                await _await_ready(machine, spec, planner.refresh() + steps)
            else:
                await machine.go_on(None)
            machine.write_record()
        return machine


async def _await_ready(machine: Machine, spec: Spec, steps: list[Action]) -> None:
    while (received := await machine.aether.receive()) is not None:
        for kind, _, payload in received:
            if kind == lib.FRAME_READY:
                return
            if kind == lib.FRAME_ACTION_FAILED:
                index, number = frames.parse_pair(payload)
                raise ActionFailed(steps[min(index, len(steps) - 1)], number & 0xFFF)
            if kind == lib.FRAME_REFUSED:
                raise setup_error(spec, *frames.parse_pair(payload))
            if kind == lib.FRAME_HELLO and frames.parse_hello(payload).version > lib.AETHER_VERSION:
                raise Unsupported("the guest's aether is from a newer release; upgrade the node")
    raise PortClosed("the guest's port has closed")
