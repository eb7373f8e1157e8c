"""Starts one service of a compose file in its sandbox, and waits until it is ready."""

import contextlib
import itertools
import posixpath
import time
from collections.abc import Mapping
from typing import Any

import anyio

from libdsec.adapters._compose import Service
from libdsec.errors import InvalidArgument, SandboxEnded, Unavailable
from libdsec.results import PlatformFault, Result
from libdsec.sandbox import Sandbox

SETTLING_S = 1.0
"""How long a service with no health check has to set itself up.

Docker takes about this long to start a container, and some entry points count on that.
"""

MAX_RESTARTS = 8
_IDLE_COMMANDS = ("tail -f /dev/null", "sh -c sleep infinity", "sleep infinity")
_CHECK_DEFAULTS = {"Interval": 30e9, "Timeout": 30e9, "StartPeriod": 0, "Retries": 3}
_SHOWN_CHARACTERS = 2000
_PARTS_THAT_STALL = ("cpu", "store", "layer_server", "gateway", "aether", "daemon")


class Startup:
    """Starts one service's main process, and waits until it is ready.

    `config` is the config of the service's image.
    """

    def __init__(self, service: Service, sandbox: Sandbox, config: Mapping[str, Any]) -> None:
        self._service = service
        self._sandbox = sandbox
        self._config = config
        self._restarts = 0
        self.excused: list[PlatformFault] = []
        """The faults that have cost only tries of a health check, and do not spoil a reward."""
        if service.entrypoint is not None:
            self._argv = service.entrypoint + (service.command or [])
        else:
            command = config.get("Cmd") if service.command is None else service.command
            entrypoint = config.get("Entrypoint") or []
            self._argv = ([] if entrypoint == [""] else entrypoint) + (command or [])

    async def begin(self) -> None:
        """Give the service its names and its volumes' directories, and start its main process."""
        if not self._argv:
            raise InvalidArgument(f"the service {self._service.name!r} has no command to run")
        await self._set_up_names()
        directories = [each.target for each in self._service.volumes]
        for directory in (*directories, *(self._config.get("Volumes") or ())):
            try:
                await self._sandbox.stat(directory, user=0)
            except FileNotFoundError:
                # Writing a file makes its directories, so the image needs no mkdir.
                file = posixpath.join(directory, "new")
                await self._sandbox.write_file(file, "", user=0)
                await self._sandbox.remove(file, user=0)
        self._main = await self._sandbox.spawn(self._argv, stdin="")

    async def _set_up_names(self) -> None:
        if hosts := self._service.hosts:
            text = await self._sandbox.read_file("/etc/hosts", user=0)
            text += "".join(f"{address}\t{name}\n" for address, name in hosts).encode()
            await self._sandbox.write_file("/etc/hosts", text, user=0)
        if servers := self._service.name_servers:
            lines = "".join(f"nameserver {each}\n" for each in servers)
            await self._sandbox.write_file("/etc/resolv.conf", lines, user=0)

    def _failure(self, what: str, result: Result) -> SandboxEnded:
        output = (result.stdout + result.stderr)[-_SHOWN_CHARACTERS:].strip()
        message = (
            f"the service {self._service.name!r}: {what} exit code {result.exit_code}: {output}"
        )
        return SandboxEnded(message.removesuffix(": "), "unhealthy", "caller")

    async def watch(self, seconds: float | None) -> None:
        """Wait until the main process has run for `seconds`, or has exited with 0.

        If it fails, restart it if the service allows that, and otherwise raise `SandboxEnded`.
        """
        with contextlib.suppress(TimeoutError):
            while (result := await self._main.wait(seconds)).exit_code:
                if not self._service.restarts or self._restarts == MAX_RESTARTS:
                    raise self._failure("it ended with", result)
                await anyio.sleep(0.1 * 2**self._restarts)  # as under Docker
                self._restarts += 1
                self._main = await self._sandbox.spawn(self._argv, stdin="")
            await anyio.sleep(seconds or 0)  # it may have left its work in the background

    async def await_ready(self) -> None:
        """Wait until the health check passes, or for `SETTLING_S` if there is none."""
        of_image = {k: v for k, v in (self._config.get("Healthcheck") or {}).items() if v}
        check = _CHECK_DEFAULTS | of_image | self._service.healthcheck
        match check.get("Test"):
            case ["CMD-SHELL", text]:
                shell = self._config.get("Shell") or ["/bin/sh", "-c"]
                await self._await_health([*shell, text], check)
            case ["CMD", *argv]:
                await self._await_health(argv, check)
            case _ if not self._only_keeps_alive():
                await self.watch(SETTLING_S)

    def _only_keeps_alive(self) -> bool:
        """Return whether the main process does nothing but keep a container alive."""
        return " ".join(self._argv) in _IDLE_COMMANDS

    async def excuse_failed_try(self) -> None:
        """Excuse the faults so far that can have done no more than fail a try of a health check.

        Call this when a try has raised `Unavailable`. A later try that passes shows that a stall
        has done no harm. It cannot show that of a failed download, a full disk or a killed process,
        if the service has been setting itself up.
        """
        faults = (await self._sandbox.info()).platform_faults
        self.excused = [
            fault for fault in faults if self._only_keeps_alive() or fault.part in _PARTS_THAT_STALL
        ]

    async def _pause_between_tries(self, seconds: float) -> None:
        try:
            await self.watch(seconds)
        except Unavailable as error:
            if error.result:  # the main process has ended, and the fault may be why
                raise
            await self.excuse_failed_try()
            await anyio.sleep(seconds)

    async def _await_health(self, argv: list[str], check: Mapping[str, Any]) -> None:
        """Run the health check until it passes, more often than Docker would, and for as long."""
        began = time.monotonic()
        limit_s = (check["StartPeriod"] + check["Retries"] * check["Interval"]) / 1e9
        fault = None
        for tries in itertools.count(1):
            try:
                result = await self._sandbox.exec(argv, timeout=check["Timeout"] / 1e9)
            except Unavailable as error:
                fault = error
                await self.excuse_failed_try()
            else:
                if result.exit_code == 0:
                    return
            waited = time.monotonic() - began
            if waited > limit_s and tries >= check["Retries"]:
                raise fault or self._failure("its health check's last try gave", result)
            await self._pause_between_tries(min(0.02 + waited / 10, 1))
