"""One QEMU process. The jail's aether starts it, and keeps its output and its exit code."""

import contextlib
import os
import socket
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import trio

from dsec.dsecd._native import lib
from dsec.isolation import aether_frames as frames
from dsec.isolation.aether import Aether, Op
from dsec.isolation.container_instance import Container
from dsec.isolation.container_plan import SHIM_PATH
from dsec.isolation.network import namespaces
from dsec.isolation.vm import qemu
from dsec.isolation.vm.monitor import Monitor, QemuError
from libdsec import sockets
from libdsec.errors import DSecError

HANDED_SAVER, HANDED_BASE, HANDED_CHANGES, HANDED_USERFAULTFD = range(2, 6)
CONSOLE_BYTES = 1 << 20
_SOCKETS = {qemu.MONITOR: "monitor.sock", qemu.PORT: "port.sock", HANDED_SAVER: "saver.sock"}
_START_TIMEOUT_S = 120
_SHOWN_BYTES = 400


def _socket(which: int) -> socket.socket:
    kind = socket.SOCK_SEQPACKET if which == HANDED_SAVER else socket.SOCK_STREAM
    return socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK)


def connect(folder: Path, which: int) -> socket.socket:
    with sockets.short_socket_path(str(folder / _SOCKETS[which])) as path:
        connection = _socket(which)
        if number := connection.connect_ex(path):
            connection.close()
            raise QemuError(f"cannot reach QEMU: {os.strerror(number)}")
    return connection


def _own_files(
    folder: Path, hardware: qemu.Hardware, stack: contextlib.ExitStack
) -> dict[int, int]:
    fds = {}
    for which, name in _SOCKETS.items():
        (folder / name).unlink(missing_ok=True)
        with sockets.short_socket_path(str(folder / name)) as path:
            (listener := stack.enter_context(_socket(which))).bind(path)
        listener.listen()
        listener.setblocking(True)
        fds[which] = listener.fileno()
    for which, size in (
        (lib.HANDED_RAM, hardware.ram_bytes),
        (lib.HANDED_PMEM, hardware.pmem_bytes),
    ):
        fds[which] = os.memfd_create("placeholder")
        stack.callback(os.close, fds[which])
        os.ftruncate(fds[which], size)
    return fds


def _hand_over(connection: socket.socket, hardware: qemu.Hardware, fds: Mapping[int, int]) -> None:
    sizes = hardware.layer_sizes if hardware.pmem_bytes else ()
    flags = (which in fds for which in (HANDED_BASE, HANDED_CHANGES, HANDED_USERFAULTFD))
    message = struct.pack(f"=4I{len(sizes)}Q", *flags, len(sizes), *sizes)
    with open(os.devnull, "rb") as nothing:
        in_order = [fds.get(which, nothing.fileno()) for which in range(max(fds) + 1)]
        socket.send_fds(connection, [message], in_order)


class QemuProcess:
    def __init__(self, aether: Aether, folder: Path, op_id: bytes) -> None:
        self._aether, self._folder, self._id = aether, folder, op_id
        self._monitor: Monitor | None = None

    @classmethod
    async def start(
        cls, jail: Container, folder: Path, hardware: qemu.Hardware, fds: Mapping[int, int]
    ) -> Self:
        """The guest does not run yet. With memory among `fds`, it waits for a snapshot's state."""
        is_restored = HANDED_BASE in fds or HANDED_CHANGES in fds
        argv = map(str.encode, qemu.arguments(hardware, is_restored=is_restored))
        variables = [f"LD_PRELOAD={SHIM_PATH}".encode(), b"MALLOC_ARENA_MAX=1"]
        program = frames.Program(b"65534:65534", b"/", [*argv], variables)
        flags = lib.OP_RETAIN | lib.OP_INPUT | lib.OP_MORE_INPUT
        process = cls(jail.aether, folder, op_id := os.urandom(16))
        request = frames.run(op_id, frames.Settings(flags, 0, 0, CONSOLE_BYTES), program, b"")
        with contextlib.ExitStack() as stack:
            all_fds = {**fds, **_own_files(folder, hardware, stack)}
            stack.callback(os.close, network := jail.open_network())
            with namespaces.inside(network):
                listener = stack.enter_context(_socket(HANDED_SAVER))
            listener.bind("\0dsec-qemu")
            listener.listen()
            async with await jail.aether.start(op_id, request) as op:
                op.ends_with_block = False
                await op.accepted()
            with trio.move_on_after(_START_TIMEOUT_S) as patience:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(process._cancel_at_end, patience)
                    await trio.lowlevel.wait_readable(listener)
                    nursery.cancel_scope.cancel()
            if patience.cancelled_caught:
                raise QemuError(f"QEMU did not start: {await process.output_tail(1)}")
            with listener.accept()[0] as connection:
                _hand_over(connection, hardware, all_fds)
        return process

    async def _cancel_at_end(self, scope: trio.CancelScope) -> None:
        with contextlib.suppress(DSecError):  # its jail has gone
            await self.wait()
        scope.cancel()

    @classmethod
    async def find(cls, aether: Aether, folder: Path) -> list[Self]:
        """Those that an earlier daemon started."""
        return [cls(aether, folder, each.id) for each in await aether.listing(os.urandom(16))]

    async def monitor(self) -> Monitor:
        if self._monitor is None:
            self._monitor = Monitor(connect(self._folder, qemu.MONITOR))
            await self._monitor.call("qmp_capabilities")
        return self._monitor

    async def call(self, command: str, arguments: object = None) -> object:
        return await (await self.monitor()).call(command, arguments)

    async def join(self) -> Op:
        """Its standard input and output are the serial console."""
        return await self._aether.join(os.urandom(16), self._id)

    async def wait(self) -> frames.Done:
        async with await self.join() as op:
            done = await op.collect(trio.CancelScope())
        assert done
        return done

    async def output_tail(self, stream: int) -> str:
        """Of the console, or of QEMU itself."""
        async with await self.join() as op:
            if not (total := (await op.read(stream, 1 << 62, 1)).offset):
                return ""
            data = await op.read(stream, max(0, total - _SHOWN_BYTES), _SHOWN_BYTES)
        text = bytes(data.content).decode(errors="replace")
        return " ".join("".join(each if each.isprintable() else " " for each in text).split())

    async def save_memory(self, fd: int, *, is_whole: bool) -> None:
        with connect(self._folder, HANDED_SAVER) as saver:
            socket.send_fds(saver, [bytes([is_whole])], [fd])
            await trio.lowlevel.wait_readable(saver)
            if len(answer := saver.recv(4)) != 4:
                raise QemuError("QEMU ended while its memory was being saved")
        if number := int.from_bytes(answer, "little") & 0xFFF:
            raise OSError(number, os.strerror(number))

    def close(self) -> None:
        if self._monitor:
            self._monitor.close()

    async def end(self) -> None:
        self.close()
        async with await self.join() as op:
            await op.kill()
            op.forget()
