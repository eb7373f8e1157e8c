"""A client of QMP, the protocol by which QEMU takes commands.

A guest may have taken its QEMU over, so the answers are not trusted.
"""

import contextlib
import itertools
import json
import socket
from typing import Any

import trio

_MAX_LINE_BYTES = 1 << 20
_MAX_STATE_BYTES = 128 << 20
_TIMEOUT_S = 600


class QemuError(Exception):
    """QEMU has refused a command, has not answered, or has gone."""


class Monitor:
    """A connection to one QEMU's monitor, which runs one command at a time."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        self._socket = connected
        self._buffer = b""
        self._ids = itertools.count()
        self._lock = trio.Lock()

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            trio.lowlevel.notify_closing(self._socket)
            self._socket.close()

    async def _message(self) -> dict[str, Any]:
        while b"\n" not in self._buffer:
            if self._socket.fileno() < 0:  # Another task has closed it since the last message.
                raise trio.ClosedResourceError
            await trio.lowlevel.wait_readable(self._socket)
            data = self._socket.recv(65536)
            if not data or len(self._buffer) > _MAX_LINE_BYTES:
                raise QemuError("QEMU's monitor has gone")
            self._buffer += data
        line, _, self._buffer = self._buffer.partition(b"\n")
        try:
            return dict(json.loads(line))
        except (ValueError, TypeError, RecursionError):  # the rest of a line to an earlier daemon
            return {}

    async def call(self, command: str, arguments: object = None, fd: int | None = None) -> Any:
        """Run a command, and return its result. `fd` is sent along with the command."""
        request = {"execute": command, "arguments": arguments or {}, "id": next(self._ids)}
        try:
            with trio.fail_after(_TIMEOUT_S):
                async with self._lock:
                    data = json.dumps(request).encode()
                    socket.send_fds(self._socket, [data], [] if fd is None else [fd])
                    while (message := await self._message()).get("id") != request["id"]:
                        await trio.lowlevel.checkpoint()
        except (OSError, trio.ClosedResourceError, trio.TooSlowError) as error:
            raise QemuError(f"QEMU does not answer: {error!r}") from None
        if "return" not in message:
            raise QemuError(f"QEMU refused {command}: {str(message.get('error'))[:300]}")
        return message["return"]

    async def _begin_migration(self, command: str) -> trio.SocketStream:
        """Start a migration, and return the stream that carries all but the guest's memory.

        It is a socket, since newer QEMUs take no plain file.
        """
        shared = [{"capability": "x-ignore-shared", "state": True}]
        await self.call("migrate-set-capabilities", {"capabilities": shared})
        await self.call("migrate-set-parameters", {"max-bandwidth": 1 << 40})
        ours, theirs = socket.socketpair()
        with ours, theirs:
            await self.call("getfd", {"fdname": "state"}, theirs.fileno())
            await self.call(command, {"uri": "fd:state"})
            return trio.SocketStream(trio.socket.socket(fileno=ours.detach()))

    async def save_state(self) -> bytes:
        """Return the state of the guest's CPUs and devices."""
        state = bytearray()
        async with await self._begin_migration("migrate") as stream:
            with trio.move_on_after(_TIMEOUT_S), contextlib.suppress(trio.BrokenResourceError):
                while len(state) < _MAX_STATE_BYTES and (
                    data := await stream.receive_some(1 << 20)
                ):
                    state += data
        if len(state) >= _MAX_STATE_BYTES:
            raise QemuError("its devices' state is too large")
        await self._await_migration("migrate")
        return bytes(state)

    async def load_state(self, state: bytes) -> None:
        async with await self._begin_migration("migrate-incoming") as stream:
            with trio.move_on_after(_TIMEOUT_S), contextlib.suppress(trio.BrokenResourceError):
                await stream.send_all(state)
        await self._await_migration("migrate-incoming")

    async def _await_migration(self, command: str) -> None:
        with trio.move_on_after(_TIMEOUT_S):
            while True:
                match await self.call("query-migrate"):
                    case {"status": "completed"}:
                        return
                    case {"status": "failed" | "cancelled"} as answer:
                        raise QemuError(f"{command} failed: {str(answer.get('error-desc'))[:300]}")
                await trio.sleep(0.002)
        raise QemuError(f"{command} does not end")
