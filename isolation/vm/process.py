"""One QEMU process. The jail's aether starts it, and keeps its output and its exit code."""

import contextlib
import os
import re
import socket
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import trio

from dsec.dsecd._native import lib
from dsec.dsecd.common.tasks import in_background
from dsec.isolation import aether_frames as frames
from dsec.isolation.aether import Aether, Op
from dsec.isolation.container_instance import Container
from dsec.isolation.container_plan import SHIM_PATH
from dsec.isolation.network import namespaces
from dsec.isolation.vm import qemu
from dsec.isolation.vm.files import close_with
from dsec.isolation.vm.monitor import Monitor, QemuError
from libdsec import sockets
from libdsec.errors import DSecError

# These are indexes among the descriptors that QEMU is handed, as in `enum handed` of handover.h.
HANDED_SAVER, HANDED_BASE, HANDED_CHANGES, HANDED_USERFAULTFD = range(2, 6)
CONSOLE_STREAM = 0
"""QEMU's standard output, which is the guest's serial console."""
ERROR_STREAM = 1
"""QEMU's standard error, which has its own messages."""
CONSOLE_BYTES = 1 << 20
_SOCKETS = {qemu.MONITOR: "monitor.sock", qemu.PORT: "port.sock", HANDED_SAVER: "saver.sock"}
_START_TIMEOUT_S = 120
_TAIL_BYTES = 400
_SEARCHED_BYTES = 16 << 10
_KERNEL_CRASH = re.compile(rb"Oops: |kernel BUG at |BUG: ")
_TELLING_LINES = re.compile(rb"(?:Oops|BUG|RIP|RSP|CR2|Workqueue): .{0,70}|kernel BUG at .{0,70}")


def _socket(which: int) -> socket.socket:
    kind = socket.SOCK_SEQPACKET if which == HANDED_SAVER else socket.SOCK_STREAM
    return socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK)


def connect(directory: Path, which: int) -> socket.socket:
    """Connect to the socket of QEMU's that has the handover index `which`."""
    with sockets.short_socket_path(str(directory / _SOCKETS[which])) as path:
        connection = _socket(which)
        if number := connection.connect_ex(path):
            connection.close()
            raise QemuError(f"cannot reach QEMU: {os.strerror(number)}")
    return connection


async def stream_size(op: Op, stream: int) -> int:
    """Return how many bytes a process has written to an output stream so far."""
    past_the_end = 1 << 62
    return (await op.read(stream, past_the_end, 1)).offset


def _make_own_files(
    directory: Path, hardware: qemu.Hardware, stack: contextlib.ExitStack
) -> dict[int, int]:
    """Make QEMU's listening sockets, and the empty files in whose place the shim maps memory."""
    fds = {}
    for which, name in _SOCKETS.items():
        (directory / name).unlink(missing_ok=True)
        listener = stack.enter_context(_socket(which))
        with sockets.short_socket_path(str(directory / name)) as path:
            listener.bind(path)
        listener.listen()
        listener.setblocking(True)
        fds[which] = listener.fileno()
    for which, size in (
        (lib.HANDED_RAM, hardware.ram_bytes),
        (lib.HANDED_PMEM, hardware.pmem_bytes),
    ):
        fds[which] = close_with(stack, os.memfd_create("placeholder"))
        os.ftruncate(fds[which], size)
    return fds


def _hand_over(connection: socket.socket, hardware: qemu.Hardware, fds: Mapping[int, int]) -> None:
    """Send the shim a `struct handover` and the descriptors, with /dev/null in each gap."""
    sizes = hardware.layer_sizes if hardware.pmem_bytes else ()
    flags = (which in fds for which in (HANDED_BASE, HANDED_CHANGES, HANDED_USERFAULTFD))
    message = struct.pack(f"=4I{len(sizes)}Q", *flags, len(sizes), *sizes)
    with open(os.devnull, "rb") as nothing:
        in_order = [fds.get(which, nothing.fileno()) for which in range(max(fds) + 1)]
        socket.send_fds(connection, [message], in_order)


class QemuProcess:
    """A handle on one QEMU, which runs as a retained process of its jail's aether."""

    def __init__(self, aether: Aether, directory: Path, op_id: bytes) -> None:
        self._aether = aether
        self._directory = directory
        self._id = op_id
        self._monitor: Monitor | None = None

    @classmethod
    async def start(
        cls, jail: Container, directory: Path, hardware: qemu.Hardware, fds: Mapping[int, int]
    ) -> Self:
        """Start QEMU with the guest stopped, and hand it `fds`, which are keyed by handover index.

        If a memory file is among them, QEMU then waits for a saved state.
        """
        is_restored = HANDED_BASE in fds or HANDED_CHANGES in fds
        has_saved_disks = qemu.FIRST_SAVED_DISK in fds
        words = qemu.arguments(hardware, is_restored=is_restored, has_saved_disks=has_saved_disks)
        argv = map(str.encode, words)
        variables = [f"LD_PRELOAD={SHIM_PATH}".encode(), b"MALLOC_ARENA_MAX=1"]
        program = frames.Program(b"65534:65534", b"/", [*argv], variables)
        flags = lib.OP_RETAIN | lib.OP_INPUT | lib.OP_MORE_INPUT
        op_id = os.urandom(16)
        process = cls(jail.aether, directory, op_id)
        request = frames.run(op_id, frames.Settings(flags, 0, 0, CONSOLE_BYTES), program, b"")
        with contextlib.ExitStack() as stack:
            all_fds = {**fds, **_make_own_files(directory, hardware, stack)}
            network = close_with(stack, jail.open_network())
            with namespaces.inside(network):
                listener = stack.enter_context(_socket(HANDED_SAVER))
            listener.bind("\0dsec-qemu")
            listener.listen()
            async with await jail.aether.start(op_id, request) as op:
                op.ends_with_block = False
                await op.accepted()
            with trio.move_on_after(_START_TIMEOUT_S) as timeout:
                async with in_background(process._cancel_at_end, timeout):
                    await trio.lowlevel.wait_readable(listener)
            if timeout.cancelled_caught:
                raise QemuError(f"QEMU did not start: {await process.output_tail(ERROR_STREAM)}")
            with listener.accept()[0] as connection:
                _hand_over(connection, hardware, all_fds)
        return process

    async def _cancel_at_end(self, scope: trio.CancelScope) -> None:
        with contextlib.suppress(DSecError):  # The jail has gone.
            await self.wait()
        scope.cancel()

    @classmethod
    async def find(cls, aether: Aether, directory: Path) -> list[Self]:
        """Return the QEMU processes that an earlier daemon started in a jail."""
        return [cls(aether, directory, each.id) for each in await aether.listing(os.urandom(16))]

    async def monitor(self) -> Monitor:
        if self._monitor is None:
            self._monitor = Monitor(connect(self._directory, qemu.MONITOR))
            await self._monitor.call("qmp_capabilities")
        return self._monitor

    async def call(self, command: str, arguments: object = None) -> object:
        return await (await self.monitor()).call(command, arguments)

    async def join(self) -> Op:
        """Open a handle on the process. Its standard input and output are the serial console."""
        return await self._aether.join(os.urandom(16), self._id)

    async def wait(self) -> frames.Done:
        async with await self.join() as op:
            done = await op.collect(trio.CancelScope())
        assert done
        return done

    async def output_tail(self, stream: int) -> str:
        """Return the end of an output stream as one printable line, for an error message.

        A kernel's report of its crash is long, so only the lines that say why and where are taken.
        """
        async with await self.join() as op:
            total = await stream_size(op, stream)
            if not total:
                return ""
            data = await op.read(stream, max(0, total - _SEARCHED_BYTES), _SEARCHED_BYTES)
        content = bytes(data.content)
        shown = content[-_TAIL_BYTES:]
        if crash := _KERNEL_CRASH.search(content):
            shown = b" ".join(_TELLING_LINES.findall(content, crash.start()))[:_TAIL_BYTES]
        text = shown.decode(errors="replace")
        return " ".join("".join(each if each.isprintable() else " " for each in text).split())

    async def save_memory(self, fd: int, *, is_whole: bool) -> None:
        """Have the shim write the guest's memory to `fd`: all of it, or only the changed pages."""
        with connect(self._directory, HANDED_SAVER) as saver:
            socket.send_fds(saver, [bytes([is_whole])], [fd])
            await trio.lowlevel.wait_readable(saver)
            if len(answer := saver.recv(4)) != 4:
                raise QemuError("QEMU ended while its memory was being saved")
        if number := int.from_bytes(answer, "little") & 0xFFF:
            raise OSError(number, os.strerror(number))

    def close(self) -> None:
        """Close the connection to the monitor, and leave QEMU running."""
        if self._monitor:
            self._monitor.close()

    async def end(self) -> None:
        self.close()
        async with await self.join() as op:
            await op.kill()
            op.forget()
