"""A VM's QEMU, from its start to its end: booting, restoring, stopping and saving."""

import contextlib
import errno
import fcntl
import os
import shutil
import signal
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import trio

from dsec.dsecd._native import lib
from dsec.isolation.aether_frames import BadFrame
from dsec.isolation.backend import Ending
from dsec.isolation.container_instance import Container
from dsec.isolation.network import addresses, namespaces
from dsec.isolation.vm import files, process, qemu, seed
from dsec.isolation.vm.channel import GuestChannel, PortClosed
from dsec.isolation.vm.monitor import QemuError
from dsec.isolation.vm.process import QemuProcess
from dsec.isolation.vm.qemu import Hardware
from libdsec.errors import DSecError, Unsupported
from libdsec.results import Fault

_TUNSETIFF, _TUNSETPERSIST, _TAP_FLAGS = 0x400454CA, 0x400454CB, 0x5002  # with a virtio header
_KVM_WATCH_S = 5


@dataclass(frozen=True)
class Held:
    """What the jail holds open, in this order, so that they last while no daemon runs."""

    layers: int
    has_backing: bool
    has_base: bool
    is_paged: bool

    def places(self) -> list[int]:
        layers = range(lib.HANDED_LAYERS, lib.HANDED_LAYERS + self.layers)
        return [*layers] + [qemu.BACKING] * self.has_backing + [process.HANDED_BASE] * self.has_base


def _open_tap(jail: Container) -> int:
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, network := jail.open_network())
        try:
            with namespaces.inside(network):
                tap = stack.enter_context(open("/dev/net/tun", "r+b", buffering=0))
        except FileNotFoundError:
            raise Unsupported("microVMs need /dev/net/tun: run `modprobe tun`") from None
        fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", addresses.TAP.encode(), _TAP_FLAGS))
        fcntl.ioctl(tap, _TUNSETPERSIST, 1)
        return os.dup(tap.fileno())


class Runner:
    """Its calls raise QemuError, PortClosed or OSError. `on_end` hears of the first cause."""

    def __init__(
        self,
        jail: Container,
        hardware: Hardware,
        held: Held,
        kept_free: float,
        nursery: trio.Nursery,
        on_end: Callable[[Ending], None] = lambda ending: None,
    ) -> None:
        self.jail, self.hardware, self.held = jail, hardware, held
        self.folder = jail.folder
        self.channel = GuestChannel(nursery, self.break_off)
        self.process: QemuProcess | None = None
        self.ending: Ending | None = None
        self.ended = trio.Event()
        self._has_run = True
        """Whether the guest has, in this process. Until then it cannot be at fault."""
        self._kept_free, self._nursery, self._on_end = kept_free, nursery, on_end
        nursery.start_soon(self._pump)

    def end(self, reason: str, fault: Fault, detail: str) -> None:
        if not self.ending:
            self.ending = Ending(reason, fault, detail)
            self.ended.set()
            self.channel.close()
            if self.process:
                self.process.close()
            self._on_end(self.ending)

    def break_off(self, cause: str) -> None:
        self.end("guest_broken", "agent", cause)

    async def explain(self, error: Exception) -> Ending:
        """For a call that has failed. If QEMU has ended, that is the cause."""
        with trio.move_on_after(5 if isinstance(error, QemuError | PortClosed) else 0):
            await self.ended.wait()
        self.end("vm_lost", "platform", str(error))
        assert self.ending
        return self.ending

    async def _pump(self) -> None:
        with contextlib.suppress(BadFrame):
            await self.jail.aether.pump()
        self.end("aether_died", "platform", "that of its jail")

    async def _watch(self, running: QemuProcess) -> None:
        with contextlib.suppress(DSecError):  # the jail has gone
            done = await running.wait()
            if running is not self.process:
                return
            code = os.waitstatus_to_exitcode(done.wait_status)
            said = await running.output_tail(1)
            if code in (lib.PAGER_FAILED, -signal.SIGBUS) or not self._has_run:
                self.end("vm_lost", "platform", said or "its memory or layers could not be read")
            elif (code == -signal.SIGKILL and not done.oom_kills) or "on signal" in said:
                self.end("vm_lost", "platform", "QEMU was killed")
            elif code == -signal.SIGKILL and self.hardware.is_micro:
                # QEMU's limit covers all that this guest can touch, so the memory was the host's,
                # the node's or QEMU's own. A full VM's guest can fill the network stack in QEMU, so
                # for that one the node's record of its kills has to decide.
                self.end("vm_lost", "platform", "QEMU was killed for lack of memory")
            elif code:  # a guest can bring that about
                self.end("guest_crashed", "agent", f"QEMU ended with {code}: {said}")
            else:
                said = await running.output_tail(0)
                self.end("guest_crashed", "agent", f"it shut down or restarted: {said}")

    async def _watch_kvm(self, running: QemuProcess) -> None:
        """When KVM cannot go on, as for a page that cannot be read, QEMU only stops the guest."""
        with contextlib.suppress(QemuError):
            while True:
                await trio.sleep(_KVM_WATCH_S)
                if running is not self.process or self.ending:
                    return
                if "internal-error" in str(await running.call("query-status")):
                    self.end("guest_crashed", "agent", "KVM could not run it any further")

    def take(self, running: QemuProcess) -> None:
        self.process = running
        self._nursery.start_soon(self._watch, running)
        if self.hardware.uses_kvm:
            self._nursery.start_soon(self._watch_kvm, running)

    def _open_files(self, more: dict[int, str], stack: contextlib.ExitStack) -> dict[int, int]:
        """It blocks."""
        places = self.held.places()
        paths = dict(zip(places, self.jail.held_files(len(places)), strict=True)) | more
        if self.held.is_paged:
            paths[process.HANDED_USERFAULTFD] = "/dev/userfaultfd"
        fds = {}
        for which, path in paths.items():
            fds[which] = os.open(path, os.O_RDONLY)
            stack.callback(os.close, fds[which])
        for number in range(self.hardware.disks):
            fds[qemu.FIRST_DISK + number] = fd = os.open(self.folder / seed.disk_name(number), 0)
            stack.callback(os.close, fd)
            os.fchmod(fd, 0o666)  # QEMU opens it anew; its folder is shut to all others
        if self.hardware.is_micro:
            fds[qemu.TAP] = _open_tap(self.jail)
            stack.callback(os.close, fds[qemu.TAP])
        return fds

    async def _start(self, paths: dict[int, str], nonce: bytes | None) -> QemuProcess:
        with contextlib.ExitStack() as stack:
            fds = await trio.to_thread.run_sync(self._open_files, paths, stack)
            self._has_run = False
            self.take(
                running := await QemuProcess.start(self.jail, self.folder, self.hardware, fds)
            )
        self.attach(nonce)
        return running

    def attach(self, nonce: bytes | None) -> None:
        if self.hardware.has_aether:
            self.channel.attach(process.connect(self.folder, qemu.PORT), nonce)

    async def boot(self, kernel_layer: str | None) -> None:
        """Returns once the guest takes plans, if it ever will."""
        paths: dict[int, str] = {}
        with contextlib.ExitStack() as stack:

            def open_kernel(layer: str) -> None:
                paths[qemu.KERNEL] = files.open_in_layer(
                    layer, f"{files.KERNEL_FOLDER}/kernel", stack
                )
                stack.callback(os.close, fd := files.initramfs(layer))
                paths[qemu.INITRAMFS] = f"/proc/self/fd/{fd}"

            if kernel_layer:
                await trio.to_thread.run_sync(open_kernel, kernel_layer)
            await self._start(paths, bytes(lib.PACKET_NONCE_SIZE))
        await self.call("cont")
        if self.hardware.has_aether:
            await self.channel.is_synced.wait()

    async def load(self, state: Path, changes: Path | None, nonce: bytes | None) -> None:
        """It stays stopped."""
        running = await self._start(
            {process.HANDED_CHANGES: str(changes)} if changes else {}, nonce
        )
        content = await trio.to_thread.run_sync(state.read_bytes)
        await (await running.monitor()).load_state(content)

    async def call(self, command: str, arguments: object = None) -> object:
        if not self.process:
            raise QemuError("QEMU is not running")
        self._has_run |= command == "cont"
        return await self.process.call(command, arguments)

    def _check_room(self, size: int) -> None:
        if shutil.disk_usage(self.folder).free - size < self._kept_free:
            raise OSError(errno.ENOSPC, "the node's disk has no room for it")

    async def save(self, folder: Path, *, is_whole: bool) -> None:
        """It has been stopped, and stays so."""
        assert self.process
        is_copied = is_whole and self.held.has_base
        base = self.jail.held_files(len(self.held.places()))[-1] if is_copied else os.devnull
        most = self.jail.read_usage().memory_bytes + os.path.getsize(base)
        self._check_room(min(most, self.hardware.ram_bytes))
        state = await (await self.process.monitor()).save_state()
        await trio.to_thread.run_sync((folder / seed.STATE).write_bytes, state)
        with (folder / seed.MEMORY).open("xb") as memory:
            await self.process.save_memory(memory.fileno(), is_whole=is_whole)

    async def copy_disks(self, source: Path, target: Path) -> None:
        for name in map(seed.disk_name, range(self.hardware.disks)):
            self._check_room(
                (await trio.to_thread.run_sync(os.stat, source / name)).st_blocks * 512
            )
            await trio.to_thread.run_sync(files.copy, source / name, target / name)

    async def end_process(self) -> None:
        running, self.process = self.process, None
        self.channel.detach()
        if running:
            await running.end()

    async def destroy(self) -> None:
        """For one that never became a sandbox."""
        self.end("stopped", "caller", "")
        with trio.CancelScope(shield=True):
            await self.jail.destroy()
