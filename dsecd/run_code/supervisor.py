"""The daemon's side of `/run_code`: it starts the process, and retires earlier daemons' ones.

Each daemon starts a process of its own, on the listening socket of the one before. The older
process then answers the requests that it holds, and exits. So the port is never closed, and a
restart is all that a new release, token or certificate needs.
"""

import contextlib
import dataclasses
import logging
import signal
import socket
from collections.abc import Callable
from pathlib import Path

import trio

from dsec.dsecd.common.helper_process import HelperProcess
from dsec.dsecd.common.service import START_TIMEOUT_S, Service, restart
from dsec.dsecd.config.node_config import Config
from dsec.dsecd.core import certificates
from dsec.dsecd.run_code import control
from dsec.lazyfs.store.catalog import Catalog
from libdsec import sockets
from libdsec.errors import DSecError, Unavailable

log = logging.getLogger("dsec.run_code")

_ANSWER_TIMEOUT_S = 20
"""An earlier process that hangs holds up the daemon's start, for which clients wait only 60 s."""
_STOP_TIMEOUT_S = 5
_BACKLOG = 4096


class _ServerProcess(HelperProcess):
    """A `/run_code` process, and the daemon's connection to it."""

    def __init__(self, pid: int, path: Path, connection: socket.socket) -> None:
        super().__init__(pid)
        self._path = path
        self._connection = connection

    async def retire(self) -> None:
        """Ask the process to stop accepting, and wait until it has closed the listening socket.

        It is killed if it does not answer in time.
        """
        with trio.move_on_after(_ANSWER_TIMEOUT_S) as waiting, contextlib.suppress(OSError):
            self._connection.send(control.RETIRE)
            await trio.lowlevel.wait_readable(self._connection)
            self._connection.recv(1)
        if waiting.cancelled_caught:
            self.kill()

    async def wait(self) -> None:
        """Wait for the process to end, and clean up after it. Do not call `retire` from then on."""
        with self._connection:
            await trio.lowlevel.wait_readable(self._connection)
        await self.reap()
        self._path.unlink(missing_ok=True)


async def _attach(
    service: Service, path: Path, timeout_s: float
) -> tuple[_ServerProcess, socket.socket | None] | None:
    """Connect to the process behind `path`, and get its listening socket if it still has one."""
    with contextlib.ExitStack() as cleanup:
        connection = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        connection.setblocking(False)
        try:
            with sockets.short_socket_path(str(path)) as short_path:
                connection.connect(short_path)
            with trio.fail_after(timeout_s):
                await trio.lowlevel.wait_readable(connection)
            greeting, fds, _, _ = socket.recv_fds(connection, control.GREETING.size, 1)
            if not greeting:
                raise ConnectionResetError
            listener = cleanup.enter_context(socket.socket(fileno=fds[0])) if fds else None
            version, pid = control.GREETING.unpack(greeting)
            service.check_version(version)
            process = _ServerProcess(pid, path, connection)
        except trio.TooSlowError:
            log.error("the /run_code process does not answer", extra={"socket": path})
            if path.name.isdigit():  # it still listens there, so the id is still its own
                await HelperProcess(int(path.name)).reap()
        except OSError:  # it has ended
            pass
        else:
            if listener:
                listener.set_inheritable(False)
            cleanup.pop_all()
            return process, listener
    path.unlink(missing_ok=True)
    return None


def _resolve(address: tuple[str, int]) -> tuple[socket.AddressFamily, tuple[object, ...]]:
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    return family, socket.getaddrinfo(*address, family, socket.SOCK_STREAM)[0][4]


class Supervisor:
    """Keeps `/run_code` served as the configuration says, or not at all if it has no such table.

    Call `listen` and then `start`. The processes run on after the daemon, unless it calls `stop`.
    """

    def __init__(self, config: Config, directory: Path, mounts: Path) -> None:
        self._config = config
        self._directory = directory
        self._service = Service(
            name="the /run_code process",
            module="dsec.dsecd.run_code",
            version=control.VERSION,
            socket_path=directory / "starting",  # it is renamed to the process's id
            mounts=mounts,
        )
        self._listener: socket.socket | None = None
        self._earlier: list[_ServerProcess] = []
        self._running: set[_ServerProcess] = set()
        self._is_stopping = False
        self._is_finished = trio.Event()

    def close(self) -> None:
        if self._listener:
            self._listener.close()

    async def listen(self) -> None:
        """Take the listening socket over, or open one. Bad settings are found here."""
        settings = self._config.run_code
        try:
            family = socket.AF_INET
            address = None
            if settings:
                family, address = _resolve(settings.address)
                certificates.server_context("run_code.", settings.cert_file, settings.key_file)
            for path in list(self._directory.glob("*")):
                if attached := await _attach(self._service, path, _ANSWER_TIMEOUT_S):
                    process, listener = attached
                    await self._take_over(process, listener, address)
            if address and not self._listener:
                self._listener = socket.create_server(address, family=family, backlog=_BACKLOG)
        except OSError as error:
            shown_address = sockets.address_of(settings.address) if settings else ""
            raise Unavailable(
                f"run_code.address: cannot listen on {shown_address}: {error}"
            ) from None

    async def report_missing_images(self, catalog: Catalog) -> None:
        """Log an error for each image or layer that the settings name and the store lacks.

        The daemon starts all the same, since only a running one can import them.
        """
        if (settings := self._config.run_code) is None:
            return
        wanted = [("container_image", settings.container_image)]
        wanted += [("layers", name) for name in settings.layers]
        for key, name in wanted:
            try:
                is_missing = await catalog.find(name) is None
            except DSecError as error:
                log.warning(f"cannot look up run_code.{key}", extra={"cause": str(error)})
                return
            if is_missing:
                log.error(
                    f"run_code.{key} names {name}, which is not in the store. "
                    "Correct the name, or import it",
                    extra={"image": name},
                )

    async def _take_over(
        self, process: _ServerProcess, listener: socket.socket | None, address: object
    ) -> None:
        """Note an earlier daemon's process, and keep its listening socket if that has `address`."""
        self._earlier.append(process)
        if listener is None:
            return
        if listener.getsockname() == address:
            self.close()  # two processes can have the same socket, after a kill during `start`
            self._listener = listener
        else:
            listener.close()
            await process.retire()  # now, since the new address may overlap with its own

    async def start(
        self,
        move_to_helpers: Callable[[int], None],
        *,
        task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        """Start this daemon's process, retire the earlier ones, and replace it whenever it dies.

        `move_to_helpers` moves a process out of the daemon's service, so that it outlives it.
        """
        process = await self._spawn(move_to_helpers) if self._listener else None
        async with trio.open_nursery() as nursery:
            for earlier in self._earlier:
                await earlier.retire()
                self._running.add(earlier)
                nursery.start_soon(earlier.wait)
            task_status.started()
            if process:
                await self._keep_running(process, move_to_helpers)
        self._is_finished.set()

    async def _keep_running(
        self, first: _ServerProcess, move_to_helpers: Callable[[int], None]
    ) -> None:
        """Replace the process whenever it dies. Meanwhile callers wait in the socket's backlog."""
        process: _ServerProcess | None = first
        while process:
            await process.wait()
            self._running.remove(process)
            if not self._is_stopping:
                log.error("the /run_code process has died, and is started again")
            process = await restart(
                lambda: self._spawn(move_to_helpers), lambda: not self._is_stopping, at_once=True
            )

    async def _spawn(self, move_to_helpers: Callable[[int], None]) -> _ServerProcess:
        assert self._config.run_code and self._listener
        startup = {
            "settings": dataclasses.asdict(self._config.run_code),
            "languages": self._config.languages,
            "node_address": f"unix://{self._config.socket}",
            "log_level": self._config.log_level,
        }
        process = await self._service.start(
            startup, self._attach_to_new, move_to_helpers, fds=[self._listener.fileno()]
        )
        self._running.add(process)
        if self._is_stopping:
            process.kill()
        return process

    async def _attach_to_new(self, pid: int) -> _ServerProcess:
        path = self._service.socket_path.rename(self._directory / str(pid))
        attached = await _attach(self._service, path, START_TIMEOUT_S)
        if attached is None:
            raise Unavailable("the daemon's log says why")
        process, listener = attached
        if listener:
            listener.close()
        return process

    async def stop(self) -> None:
        """End all the processes, once they have refused the requests that they hold."""
        self._is_stopping = True
        for process in self._running:
            process.kill(signal.SIGTERM)
        with trio.move_on_after(_STOP_TIMEOUT_S):
            await self._is_finished.wait()
        for process in self._running:
            process.kill()
        await self._is_finished.wait()
