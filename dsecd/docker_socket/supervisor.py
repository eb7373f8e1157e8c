"""The daemon's side of `docker_socket`: it starts the process, or adopts an earlier daemon's."""

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import trio

from dsec.dsecd.common.messages import Channel
from dsec.dsecd.common.service import GONE, START_TIMEOUT_S, AttachedProcess, Service, restart
from dsec.dsecd.config.node_config import Config
from dsec.dsecd.docker_socket import VERSION
from libdsec import local_sockets
from libdsec.errors import Unavailable

log = logging.getLogger("dsec.docker_api")

_ANSWER_TIMEOUT_S = 20


class _ServerProcess(AttachedProcess):
    """The process that serves the socket, with the settings that it was started with."""

    def __init__(self, about: dict[str, Any], channel: Channel) -> None:
        super().__init__(about["pid"], channel)
        self.settings: dict[str, Any] = about["settings"]


class DockerSocket:
    """Keeps the Docker API served as the configuration says, or not at all.

    The process runs on after the daemon, so that no stream is cut, unless the daemon calls `stop`.
    """

    def __init__(
        self, config: Config, directory: Path, mounts: Path, move_to_helpers: Callable[[int], None]
    ) -> None:
        self._config = config
        self._move_to_helpers = move_to_helpers
        self._service = Service(
            name="the Docker API's process",
            module="dsec.dsecd.docker_socket",
            version=VERSION,
            socket_path=directory / "control",
            mounts=mounts,
        )
        self._settings = {
            "socket": str(config.docker_socket),
            "group": config.group,
            "idle_limit_s": config.docker_idle_limit_s,
            "node_address": f"unix://{config.socket}",
            "directory": str(directory / "containers"),
            "log_level": config.log_level,
        }
        self._process: _ServerProcess | None = None
        self._is_stopping = False

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Have a process with today's settings, and replace it whenever it dies."""
        with contextlib.suppress(*GONE):
            self._process = await self._attach(_ANSWER_TIMEOUT_S)
        if self._process and not self._settings.items() <= self._process.settings.items():
            self._process.kill()
            await self._process.wait()
            self._remove_socket(self._process)
            self._process = None
        if self._config.docker_socket and not self._process:
            self._process = await self._start()
        task_status.started()
        while self._process:
            await self._process.wait()
            if not self._is_stopping:
                log.error("the Docker API's process has died, and is started again")
            self._process = await restart(self._start, lambda: not self._is_stopping)

    async def _attach(self, timeout_s: float) -> _ServerProcess:
        try:
            return await self._service.attach(_ServerProcess, timeout_s)
        except trio.TooSlowError:
            raise Unavailable("the Docker API's process does not answer; kill it") from None

    async def _start(self) -> _ServerProcess:
        assert self._config.docker_socket
        with local_sockets.open_listener(
            self._config.docker_socket, self._config.group
        ) as listener:
            return await self._service.start(
                self._settings,
                lambda pid: self._attach(START_TIMEOUT_S),
                self._move_to_helpers,
                fds=[listener.fileno()],
            )

    def _remove_socket(self, process: _ServerProcess) -> None:
        Path(process.settings["socket"]).unlink(missing_ok=True)

    async def stop(self) -> None:
        self._is_stopping = True
        if process := self._process:
            process.kill()
            await process.gone.wait()
            self._remove_socket(process)
