"""A process that outlives the daemon, and takes each of its requests on a connection of its own."""

import contextlib
import json
import os
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import trio

from dsec.dsecd import _native
from dsec.dsecd.common.messages import Channel
from libdsec import sockets, wire
from libdsec.errors import error_from_wire


class HelperProcess:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.gone = trio.Event()
        self._pidfd = os.pidfd_open(self.pid)
        self._memory = os.open(f"/proc/{self.pid}/statm", os.O_RDONLY)

    def is_alive(self) -> bool:
        """A process that dies loses its memory before its files, so before any read can fail."""
        try:
            return not os.pread(self._memory, 2, 0).startswith(b"0 ")
        except OSError:
            return False

    def kill(self, number: int = signal.SIGKILL) -> None:
        with contextlib.suppress(OSError):  # it has gone
            signal.pidfd_send_signal(self._pidfd, number)

    async def reap(self) -> None:
        self.kill()
        await trio.lowlevel.wait_readable(self._pidfd)
        with contextlib.suppress(ChildProcessError):  # an earlier daemon may have started it
            os.waitid(os.P_PIDFD, self._pidfd, os.WEXITED)
        os.close(self._pidfd)
        os.close(self._memory)
        self._memory = self._pidfd = -1
        self.gone.set()


def spawn(
    module: str,
    job: object,
    socket_path: Path,
    environment: Mapping[str, str],
    fds: Sequence[int] = (),
) -> int:
    """`job` is its input. Its listening socket is descriptor 3, and `fds` follow."""
    socket_path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener, open(os.memfd_create("job"), "w+") as text:
        with sockets.short_socket_path(str(socket_path)) as path:
            listener.bind(path)
        listener.listen(4096)
        json.dump(job, text)
        text.seek(0)
        return os.posix_spawn(
            sys.executable,
            [sys.executable, "-P", "-m", module],
            environment,
            file_actions=[
                (os.POSIX_SPAWN_DUP2, text.fileno(), 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                *(
                    (os.POSIX_SPAWN_DUP2, fd, n)
                    for n, fd in enumerate([listener.fileno(), *fds], 3)
                ),
            ],
            setsid=True,
        )


async def ask(socket_path: Path, operation: str, arguments: dict[str, Any]) -> Channel:
    connection = trio.socket.socket(socket.AF_UNIX)
    try:
        with sockets.short_socket_path(str(socket_path)) as path:
            await connection.connect(path)
        channel = Channel(trio.SocketStream(connection))
        await channel.send(wire.REQUEST, (operation, arguments))
    except BaseException:
        connection.close()
        raise
    return channel


async def answer(channel: Channel, on_event: Callable[[Any], None] = lambda event: None) -> Any:
    while True:
        kind, body = await channel.receive()
        if kind == wire.REPLY:
            return body
        if kind == wire.ERROR:
            raise error_from_wire(body)
        on_event(body)


def leave_the_daemons_mounts(mounts: Path) -> None:
    """A copy of a layer's mount here would keep it for as long as the helper runs."""
    _native.enter_private_mount_namespace()
    points = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    names = {point.rpartition(b"/")[2] for point in points}
    for name in names & {*os.listdir(bytes(mounts))}:
        with contextlib.suppress(OSError):
            _native.unmount(mounts / os.fsdecode(name))
