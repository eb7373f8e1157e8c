"""The daemon's side of a service: a helper process that outlives it.

Sandboxes depend on the layer server and the gateway, and callers on `/run_code`, so these go on
while the daemon restarts. The next daemon finds each by its Unix socket, and attaches to it.
"""

import contextlib
import json
import os
import signal
import socket
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import trio

from dsec.dsecd.common.blocking import run_blocking
from dsec.dsecd.common.helper_process import HelperProcess, helper_command, helper_environment
from dsec.dsecd.common.messages import Channel
from dsec.dsecd.common.service_main import SOCKET_FD
from dsec.dsecd.common.stream import Stream
from libdsec import sockets, wire
from libdsec.errors import DSecError, Unavailable, error_from_wire
from libdsec.versions import check_version

START_TIMEOUT_S = 120
GONE = (OSError, trio.BrokenResourceError)
"""What an attempt to reach a service raises if there is none, or if it dies meanwhile."""

_RESTART_PAUSE_S = 1
_BACKLOG = 4096

P = TypeVar("P", bound=HelperProcess)
OnEvent = Callable[[Any], None]


def ignore_event(event: object) -> None:
    pass


class AttachedProcess(HelperProcess):
    """A service's process, with the connection that tells it that a daemon is running."""

    def __init__(self, pid: int, channel: Channel) -> None:
        super().__init__(pid)
        self._channel = channel

    async def wait(self, on_event: OnEvent = ignore_event) -> None:
        """Pass on the process's events until it ends, and then reap it."""
        await self.read_events(on_event)
        with trio.CancelScope(shield=True):
            await self.reap()

    async def read_events(self, on_event: OnEvent) -> None:
        """Pass on the process's events until its connection ends."""
        with contextlib.closing(self._channel), contextlib.suppress(trio.BrokenResourceError):
            while True:
                _, event = await self._channel.receive()
                on_event(event)


class Pipeline:
    """One connection to a service, on which many quick requests can be in flight.

    The service does them in the order of the calls.
    """

    def __init__(self, name: str, channel: Channel, nursery: trio.Nursery) -> None:
        self._name = name
        self._stream = Stream(socket.socket(fileno=channel.stream.socket.detach()), nursery)
        self._unanswered = deque[list[wire.Frame]]()
        self._answered = trio.lowlevel.ParkingLot()
        self._has_ended = False
        nursery.start_soon(self._read_answers)

    async def call(self, operation: str, arguments: Mapping[str, object]) -> Any:
        answer: list[wire.Frame] = []
        self._stream.send(wire.encode(wire.REQUEST, 0, (operation, arguments)))
        self._unanswered.append(answer)
        while not answer:
            if self._has_ended:
                raise Unavailable(f"{self._name} has gone")
            await self._answered.park()
        kind, _, body = answer[0]
        if kind == wire.ERROR:
            raise error_from_wire(body)
        return body

    async def _read_answers(self) -> None:
        reader = wire.FrameReader()
        while data := await self._stream.receive():
            for frame in reader.feed(data):
                self._unanswered.popleft().append(frame)
            self._answered.unpark_all()
        self._has_ended = True
        self._stream.close()
        self._answered.unpark_all()


@dataclass(frozen=True, kw_only=True)
class Service:
    """Starts the process of one service, attaches to it, and sends it requests."""

    name: str
    """What messages call it, such as "the layer server"."""
    module: str
    version: int
    """The latest version of its protocol that this release knows."""
    socket_path: Path
    mounts: Path
    """Where the daemon mounts layers. The process drops its copies of those mounts."""

    async def start(
        self,
        settings: Mapping[str, object],
        attach: Callable[[int], Awaitable[P]],
        move_to_helpers: Callable[[int], None],
        *,
        fds: Sequence[int] = (),
        default_environment: Mapping[str, str] | None = None,
    ) -> P:
        """Start a new process, and return what `attach` makes of its id.

        `move_to_helpers` moves the process out of the daemon's cgroup, so that it outlives the
        daemon's systemd unit. `fds` become its descriptors from SOCKET_FD + 1 on. If anything
        fails, the process is killed and Unavailable is raised.
        """
        environment = {**(default_environment or {}), **helper_environment()}
        try:
            pid = self._spawn({**settings, "mounts": str(self.mounts)}, environment, fds)
            try:
                await run_blocking(move_to_helpers, pid)
                return await attach(pid)
            except BaseException:
                _end_child(pid)
                raise
        except (*GONE, trio.TooSlowError, DSecError) as error:
            cause = str(error) or "the daemon's log says why"
            raise Unavailable(f"{self.name} did not start: {cause}") from None

    def _spawn(self, settings: object, environment: Mapping[str, str], fds: Sequence[int]) -> int:
        """Spawn the process. Its socket listens already, so requests can be sent at once."""
        self.socket_path.parent.mkdir(mode=0o700, exist_ok=True)
        self.socket_path.unlink(missing_ok=True)
        with (
            socket.socket(socket.AF_UNIX) as listener,
            open(os.memfd_create("settings"), "w+") as stdin,
        ):
            with sockets.short_socket_path(str(self.socket_path)) as path:
                listener.bind(path)
            listener.listen(_BACKLOG)
            json.dump(settings, stdin)
            stdin.seek(0)
            actions: list[tuple[Any, ...]] = [
                (os.POSIX_SPAWN_DUP2, stdin.fileno(), 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            ]
            for number, fd in enumerate([listener.fileno(), *fds], SOCKET_FD):
                actions.append((os.POSIX_SPAWN_DUP2, fd, number))
            command = helper_command(self.module)
            return os.posix_spawn(
                command[0], command, environment, file_actions=actions, setsid=True
            )

    def check_version(self, found: int) -> None:
        """Refuse to adopt a process that a newer release started."""
        check_version(self.name, found=found, supported=self.version, remedy="go back to it")

    async def attach(
        self, make: Callable[[dict[str, Any], Channel], P], timeout_s: float, **arguments: object
    ) -> P:
        """Attach to the running process, whichever daemon started it.

        `make` gets the process's description of itself, and the connection, which it must keep.
        This raises one of GONE if no process runs, and TooSlowError if it does not answer.
        """
        with trio.fail_after(timeout_s), contextlib.ExitStack() as on_failure:
            channel = await self._send("attach", arguments)
            on_failure.callback(channel.close)
            about = await _read_reply(channel, ignore_event)
            self.check_version(about["version"])
            process = make(about, channel)
            on_failure.pop_all()
        return process

    @contextlib.asynccontextmanager
    async def request(
        self, operation: str, arguments: Mapping[str, object], on_event: OnEvent = ignore_event
    ) -> AsyncIterator[Any]:
        """Send a request, and yield its reply. What it has opened stays open for the block."""
        with contextlib.ExitStack() as stack:
            try:
                channel = await self._send(operation, arguments)
                stack.callback(channel.close)
                reply = await _read_reply(channel, on_event)
            except GONE as error:
                raise Unavailable(f"{self.name} has gone {error}".strip()) from None
            yield reply

    async def open_pipeline(self, nursery: trio.Nursery) -> Pipeline:
        """Return a connection that lasts as long as the process. This raises as `attach` does."""
        with contextlib.ExitStack() as on_failure:
            channel = await self._send("pipeline", {})
            on_failure.callback(channel.close)
            await _read_reply(channel, ignore_event)
            on_failure.pop_all()
        return Pipeline(self.name, channel, nursery)

    async def _send(self, operation: str, arguments: Mapping[str, object]) -> Channel:
        connection = trio.socket.socket(socket.AF_UNIX)
        try:
            with sockets.short_socket_path(str(self.socket_path)) as path:
                await connection.connect(path)
            channel = Channel(trio.SocketStream(connection))
            await channel.send(wire.REQUEST, (operation, arguments))
        except BaseException:
            connection.close()
            raise
        return channel


async def restart(
    start: Callable[[], Awaitable[P]], is_wanted: Callable[[], bool], *, at_once: bool = False
) -> P | None:
    """Replace a process that has died, and return the new one, or None once none is wanted.

    Each attempt follows a pause, so that a process which keeps crashing cannot take a whole core.
    `at_once` leaves out the first pause.
    """
    pause_s = 0 if at_once else _RESTART_PAUSE_S
    while is_wanted():
        await trio.sleep(pause_s)
        with contextlib.suppress(DSecError):
            return await start()
        pause_s = _RESTART_PAUSE_S
    return None


async def _read_reply(channel: Channel, on_event: OnEvent) -> Any:
    while True:
        kind, body = await channel.receive()
        if kind == wire.REPLY:
            return body
        if kind == wire.ERROR:
            raise error_from_wire(body)
        on_event(body)


def _end_child(pid: int) -> None:
    with contextlib.suppress(ChildProcessError):  # it has been reaped already
        if os.waitpid(pid, os.WNOHANG)[0] == 0:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
