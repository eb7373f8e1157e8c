"""Boots, loads and saves a VM's QEMU, and decides whose fault it is when that QEMU ends."""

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
from dsec.dsecd.common.blocking import run_blocking
from dsec.isolation.aether_frames import BadFrame
from dsec.isolation.backend import Ending
from dsec.isolation.container_instance import Container
from dsec.isolation.network import addresses, namespaces
from dsec.isolation.vm import files, process, qemu, streaming
from dsec.isolation.vm.channel import GuestChannel, PortClosed
from dsec.isolation.vm.monitor import QemuError
from dsec.isolation.vm.process import CONSOLE_STREAM, ERROR_STREAM, QemuProcess
from dsec.isolation.vm.qemu import Hardware
from dsec.isolation.vm.snapshot_source import MEMORY_FILE, STATE_FILE, disk_name
from libdsec.errors import DSecError, Unsupported
from libdsec.results import Fault

_TUNSETIFF = 0x400454CA
_TUNSETPERSIST = 0x400454CB
_TAP_FLAGS = 0x5002  # IFF_TAP | IFF_NO_PI | IFF_VNET_HDR
_EXIT_TIMEOUT_S = 5
_KVM_WATCH_S = 5


@dataclass(frozen=True)
class JailFiles:
    """Says which files a jail keeps open, in this order, so that they last while no daemon runs.

    The fields are stored in the VM's record.
    """

    layers: int
    has_backing: bool
    """Whether there is a full VM's disk image."""
    has_base: bool
    """Whether there is a memory file that the VM started from."""
    is_paged: bool
    """Whether that file is read through userfaultfd."""
    saved_disks: int = 0
    """How many disks of a saved VM there are. The VM's own then hold only what it has written."""

    def handover_indexes(self) -> list[int]:
        """Return each file's index among the descriptors that are handed to QEMU."""
        indexes = list(range(lib.HANDED_LAYERS, lib.HANDED_LAYERS + self.layers))
        if self.has_backing:
            indexes.append(qemu.BACKING)
        indexes += range(qemu.FIRST_SAVED_DISK, qemu.FIRST_SAVED_DISK + self.saved_disks)
        if self.has_base:
            indexes.append(process.HANDED_BASE)
        return indexes


def _open_tap(jail: Container) -> int:
    """Open the tap device in a jail's network namespace. The device outlasts each QEMU."""
    with contextlib.ExitStack() as stack:
        network = files.close_with(stack, jail.open_network())
        try:
            with namespaces.inside(network):
                tap = stack.enter_context(open("/dev/net/tun", "r+b", buffering=0))
        except FileNotFoundError:
            raise Unsupported("microVMs need /dev/net/tun: run `modprobe tun`") from None
        fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", addresses.TAP.encode(), _TAP_FLAGS))
        fcntl.ioctl(tap, _TUNSETPERSIST, 1)
        return os.dup(tap.fileno())


class Runner:
    """Runs one VM's QEMU processes in its jail, one after another, and records why the VM ended.

    Its methods raise QemuError, PortClosed or OSError, or Unavailable if no thread can be started.
    It calls `on_end` once, when the VM ends.
    """

    def __init__(
        self,
        jail: Container,
        hardware: Hardware,
        jail_files: JailFiles,
        kept_free: float,
        nursery: trio.Nursery,
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        self.jail = jail
        self.hardware = hardware
        self.jail_files = jail_files
        self.directory = jail.directory
        self.channel = GuestChannel(nursery, self.end_as_broken)
        self.process: QemuProcess | None = None
        self.ending: Ending | None = None
        self.ended = trio.Event()
        self._has_run = True
        """Whether the guest has run in this QEMU process. Until then it cannot be at fault."""
        self._are_disks_complete = not jail_files.saved_disks
        self._kept_free = kept_free
        self._nursery = nursery
        self._on_end = on_end
        nursery.start_soon(self._pump)

    def end(self, reason: str, fault: Fault, detail: str) -> None:
        """Record that the VM has ended, and close its connections. The first cause counts."""
        if not self.ending:
            self.ending = Ending(reason, fault, detail)
            self.ended.set()
            self.channel.close()
            if self.process:
                self.process.close()
            self._on_end()

    def end_as_broken(self, cause: str) -> None:
        """End the VM because its guest has misbehaved, which is the agent's fault."""
        self.end("guest_broken", "agent", cause)

    async def end_after(self, error: Exception) -> Ending:
        """End the VM after a call has failed, and return the cause.

        A broken connection may only mean that QEMU is exiting, and then its exit is the cause.
        """
        may_be_exiting = isinstance(error, QemuError | PortClosed)
        with trio.move_on_after(_EXIT_TIMEOUT_S if may_be_exiting else 0):
            await self.ended.wait()
        self.end("vm_lost", "platform", str(error))
        assert self.ending
        return self.ending

    async def _pump(self) -> None:
        with contextlib.suppress(BadFrame):
            await self.jail.aether.pump()
        self.end("aether_died", "platform", "that of its jail")

    async def _watch(self, running: QemuProcess) -> None:
        """Wait for a QEMU to exit. Unless that was intended, end the VM and attribute the fault."""
        with contextlib.suppress(DSecError):  # The jail has gone.
            done = await running.wait()
            if running is not self.process:
                return
            code = os.waitstatus_to_exitcode(done.wait_status)
            output = await running.output_tail(ERROR_STREAM)
            if code in (lib.PAGER_FAILED, -signal.SIGBUS) or not self._has_run:
                self.end("vm_lost", "platform", output or "its memory or layers could not be read")
            elif (code == -signal.SIGKILL and not done.oom_kills) or "on signal" in output:
                self.end("vm_lost", "platform", "QEMU was killed")
            elif code == -signal.SIGKILL and self.hardware.is_micro:
                # QEMU's limit covers all that this guest can touch, so the memory was the host's,
                # the node's or QEMU's own. A full VM's guest can fill the network stack in QEMU, so
                # for that one the node's record of its kills has to decide.
                self.end("vm_lost", "platform", "QEMU was killed for lack of memory")
            elif code:  # A guest can make QEMU crash.
                self.end("guest_crashed", "agent", f"QEMU ended with {code}: {output}")
            else:
                output = await running.output_tail(CONSOLE_STREAM)
                self.end("guest_crashed", "agent", f"it shut down or restarted: {output}")

    async def _watch_kvm(self, running: QemuProcess) -> None:
        """End the VM if KVM cannot go on, as for a page that cannot be read.

        QEMU only stops the guest in that case, and does not exit.
        """
        with contextlib.suppress(QemuError):
            while True:
                await trio.sleep(_KVM_WATCH_S)
                if running is not self.process or self.ending:
                    return
                if "internal-error" in str(await running.call("query-status")):
                    self.end("guest_crashed", "agent", "KVM could not run it any further")

    def take(self, running: QemuProcess) -> None:
        """Make a process the VM's current QEMU, and watch it."""
        self.process = running
        self._nursery.start_soon(self._watch, running)
        if self.hardware.uses_kvm:
            self._nursery.start_soon(self._watch_kvm, running)

    def _open_files(self, more: dict[int, str], stack: contextlib.ExitStack) -> dict[int, int]:
        """Open the VM's files and `more`, and return them by handover index. This blocks."""
        indexes = self.jail_files.handover_indexes()
        paths = dict(zip(indexes, self.jail.held_files(len(indexes)), strict=True)) | more
        if self.jail_files.is_paged:
            paths[process.HANDED_USERFAULTFD] = "/dev/userfaultfd"
        fds = {}
        for which, path in paths.items():
            fds[which] = files.close_with(stack, os.open(path, os.O_RDONLY))
        for number in range(self.hardware.disks):
            fd = files.close_with(stack, os.open(self.directory / disk_name(number), os.O_RDONLY))
            os.fchmod(fd, 0o666)  # QEMU opens it anew. Its directory is shut to all others.
            fds[qemu.FIRST_DISK + number] = fd
        if self.hardware.is_micro:
            fds[qemu.TAP] = files.close_with(stack, _open_tap(self.jail))
        return fds

    async def _start(self, paths: dict[int, str], nonce: bytes | None) -> QemuProcess:
        with contextlib.ExitStack() as stack:
            fds = await run_blocking(self._open_files, paths, stack)
            self._has_run = False
            running = await QemuProcess.start(self.jail, self.directory, self.hardware, fds)
            self.take(running)
        self.attach(nonce)
        return running

    def attach(self, nonce: bytes | None) -> None:
        """Connect the channel to the current QEMU's port, if the guest has one."""
        if self.hardware.has_aether:
            self.channel.attach(process.connect(self.directory, qemu.PORT), nonce)

    async def boot(self, kernel_layer: str | None) -> None:
        """Boot the guest. If it is to have an aether, wait until it takes plans."""
        paths: dict[int, str] = {}
        with contextlib.ExitStack() as stack:

            def open_kernel(layer: str) -> None:
                paths[qemu.KERNEL] = files.open_in_layer(
                    layer, f"{files.KERNEL_DIRECTORY}/kernel", stack
                )
                fd = files.close_with(stack, files.initramfs(layer))
                paths[qemu.INITRAMFS] = f"/proc/self/fd/{fd}"

            if kernel_layer:
                await run_blocking(open_kernel, kernel_layer)
            await self._start(paths, bytes(lib.PACKET_NONCE_SIZE))
        await self.call("cont")
        if self.hardware.has_aether:
            await self.channel.is_synced.wait()

    async def load(self, state: Path, changes: Path | None, nonce: bytes | None) -> None:
        """Start a QEMU from a saved state, and leave the guest stopped.

        `changes` is a file of the pages that differ from the memory that the VM started from.
        """
        paths = {process.HANDED_CHANGES: str(changes)} if changes else {}
        running = await self._start(paths, nonce)
        content = await run_blocking(state.read_bytes)
        await (await running.monitor()).load_state(content)

    async def call(self, command: str, arguments: object = None) -> object:
        """Run a QMP command, and return its result."""
        if not self.process:
            raise QemuError("QEMU is not running")
        if command == "cont":
            self._has_run = True
        return await self.process.call(command, arguments)

    def _check_free_space(self, size: int) -> None:
        if shutil.disk_usage(self.directory).free - size < self._kept_free:
            raise OSError(errno.ENOSPC, "the node's disk has no room for it")

    async def save(self, directory: Path, *, is_whole: bool) -> None:
        """Write a stopped guest's state and memory into `directory`, and leave it stopped.

        Without `is_whole`, only the pages that differ from its base memory file are written.
        """
        assert self.process
        max_bytes = self.jail.read_usage().memory_bytes
        if is_whole and self.jail_files.has_base:
            base = self.jail.held_files(len(self.jail_files.handover_indexes()))[-1]
            max_bytes += os.path.getsize(base)
        self._check_free_space(min(max_bytes, self.hardware.ram_bytes))
        state = await (await self.process.monitor()).save_state()
        await run_blocking((directory / STATE_FILE).write_bytes, state)
        with (directory / MEMORY_FILE).open("xb") as memory:
            await self.process.save_memory(memory.fileno(), is_whole=is_whole)

    async def complete_disks(self) -> None:
        """Have QEMU copy into a restored VM's disks all that they still read from the saved ones.

        The guest can run meanwhile. Afterwards a copy of the disks stands by itself.
        """
        if self._are_disks_complete:
            return
        indexes = self.jail_files.handover_indexes()
        held = dict(zip(indexes, self.jail.held_files(len(indexes)), strict=True))
        for number in range(self.jail_files.saved_disks):
            saved = held[qemu.FIRST_SAVED_DISK + number]
            self._check_free_space(await run_blocking(os.path.getsize, saved))
            base = None if self.hardware.is_micro else qemu.IMAGE_NODE
            await streaming.complete(self.call, qemu.disk_node(number), base)
        self._are_disks_complete = True

    async def copy_disks(self, source: Path, target: Path) -> None:
        for name in map(disk_name, range(self.hardware.disks)):
            status = await run_blocking(os.stat, source / name)
            self._check_free_space(status.st_blocks * 512)
            await run_blocking(files.copy, source / name, target / name)

    async def end_process(self) -> None:
        """End the current QEMU without ending the VM."""
        running, self.process = self.process, None
        self.channel.detach()
        if running:
            await running.end()

    async def destroy(self) -> None:
        """End a VM that never became a sandbox, and remove its jail."""
        self.end("stopped", "caller", "")
        with trio.CancelScope(shield=True):
            await self.jail.destroy()
