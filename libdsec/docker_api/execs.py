"""The handlers that run further commands in a container.

As under Docker, only the server knows of an exec. A later one could not tell whether its output had
all been delivered, and so gives no exit code for it.
"""

import contextlib
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from anyio.abc import TaskGroup

from libdsec import checks
from libdsec.docker_api import options, processes, streams
from libdsec.docker_api.container import KILLED, Container, terminal_variables
from libdsec.docker_api.exchange import Exchange
from libdsec.docker_api.streams import Stream
from libdsec.docker_api.tasks import in_background
from libdsec.errors import DSecError, NotFound, SandboxEnded
from libdsec.http_server import HttpError
from libdsec.process import Process

KEPT_S = 600
MAX_KEPT = 100_000
"""Of the execs that do not run, this many are remembered, each for `KEPT_S`."""

_SERVED = (
    *("AttachStderr", "AttachStdin", "AttachStdout", "Cmd", "ConsoleSize", "Container", "Detach"),
    *("DetachKeys", "Env", "Tty", "User", "WorkingDir", "detachKeys"),
)


@dataclass
class _Exec:
    container: Container
    given: Mapping[str, Any]
    argv: list[str]
    detach_keys: bytes
    id: str = field(default_factory=lambda: os.urandom(32).hex())
    idle_since: float = field(default_factory=time.monotonic)
    is_started: bool = False
    process: Process | None = None
    exit_code: int | None = None
    error: Exception | None = None


class Execs:
    """Remembers each exec from its creation until a while after its end."""

    def __init__(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        self._idle: dict[str, _Exec] = {}
        self._running: dict[str, _Exec] = {}

    def _keep(self, kept: _Exec) -> None:
        self._running.pop(kept.id, None)
        kept.idle_since = time.monotonic()
        self._idle[kept.id] = kept
        while oldest := next(iter(self._idle.values()), None):
            if len(self._idle) <= MAX_KEPT and oldest.idle_since > kept.idle_since - KEPT_S:
                break
            del self._idle[oldest.id]

    def _find(self, exec_id: str) -> _Exec:
        if found := self._running.get(exec_id) or self._idle.get(exec_id):
            return found
        raise HttpError(404, f"No such exec instance: {exec_id[:100]}")

    async def create(self, exchange: Exchange, container: Container) -> None:
        given = await exchange.json()
        options.refuse_others(given, _SERVED)
        argv = options.words("Cmd", given.get("Cmd"))
        if not argv:
            raise HttpError(400, "No exec command specified")
        keys = checks.text("DetachKeys", given.get("DetachKeys") or given.get("detachKeys") or "")
        await _check_runs(container)
        made = _Exec(container, given, argv, streams.detach_keys(keys))
        self._keep(made)
        await exchange.reply(201, {"Id": made.id})

    async def start(self, exchange: Exchange, exec_id: str) -> None:
        asked = await exchange.json()
        found = self._find(exec_id)
        found.container.check_caller(exchange.peer.caller)
        if found.is_started:
            raise HttpError(409, f"the exec {exec_id} has already been started")
        found.is_started = True
        self._running[found.id] = self._idle.pop(found.id)
        given = found.given
        has_input = bool(given.get("AttachStdin")) and not asked.get("Detach")
        try:
            process = found.process = await _spawn(found, asked, has_input=has_input)
        except Exception as error:
            found.error = error
            self._keep(found)
            if isinstance(error, DSecError):
                await found.container.note_error(error)
            raise
        if asked.get("Detach"):
            self._tasks.start_soon(self._run, found, process, None)
            await exchange.reply(200)
            return
        chosen = streams.chosen_streams(
            stdout=bool(given.get("AttachStdout")), stderr=bool(given.get("AttachStderr"))
        )
        stream = await Stream.open(exchange, chosen, is_framed=not asked.get("Tty"))
        if not has_input:
            await self._run(found, process, stream)
            return
        has_terminal = bool(given.get("Tty"))
        keys = found.detach_keys if has_terminal else b""
        async with in_background(
            lambda: stream.feed(process, closes_input=not has_terminal, keys=keys)
        ):
            await self._run(found, process, stream)

    async def _run(self, running: _Exec, process: Process, stream: Stream | None) -> None:
        """Follow an exec to its end, also if its client has gone."""
        container = running.container
        output = processes.Output(container.sandbox, process.id)
        try:
            while not output.is_finished:
                pieces = await output.read(wait=True)
                if stream:
                    await stream.send(pieces)
            result = await process.wait()
            await container.copy_out()
            await container.look_for_faults()
            container.check_trusted()
            running.exit_code = result.exit_code
        except (DSecError, HttpError, OSError) as error:
            if isinstance(error, DSecError):
                await container.note_error(error)
            if isinstance(error, SandboxEnded) and not error.retryable:
                running.exit_code = KILLED
            else:
                running.error = error
                if stream:
                    await stream.send_error(str(error))
        self._keep(running)
        if stream:
            stream.close()  # Only now, since the client next asks for the exit code.
        with contextlib.suppress(DSecError):
            await process.close()

    async def resize(self, exchange: Exchange, exec_id: str) -> None:
        found = self._find(exec_id)
        if found.id in self._running and found.process:
            with contextlib.suppress(NotFound):  # It has just ended.
                await streams.resize(exchange, found.process)
                return
        await exchange.reply(200)

    async def inspect(self, exchange: Exchange, exec_id: str) -> None:
        found = self._find(exec_id)
        if found.error:
            raise HttpError(500, f"the exec has no exit code: {found.error}")
        given = found.given
        description = {
            "ID": found.id,
            "ContainerID": found.container.id,
            "Running": found.id in self._running,
            "ExitCode": found.exit_code,
            # Harnesses pass this to `kill` in the container.
            "Pid": found.process.pid if found.process else 0,
            "OpenStdin": bool(given.get("AttachStdin")),
            "OpenStdout": bool(given.get("AttachStdout")),
            "OpenStderr": bool(given.get("AttachStderr")),
            "ProcessConfig": {
                "entrypoint": found.argv[0],
                "arguments": found.argv[1:],
                "tty": bool(given.get("Tty")),
                "user": given.get("User") or "",
                "privileged": False,
            },
        }
        await exchange.reply(200, description)


async def _check_runs(container: Container) -> None:
    """Refuse an exec in a container that is known not to run. The node has the last word."""
    status = container.last
    if not status.is_running or status.is_paused or container.ending:
        status = await container.status()
    container.check_trusted()
    if status.is_paused:
        raise HttpError(409, f"container {container.id} is paused, unpause it first")
    if not status.is_running:
        raise _not_running(container)


def _not_running(container: Container) -> HttpError:
    return HttpError(409, f"container {container.id} is not running")


async def _spawn(found: _Exec, asked: Mapping[str, Any], *, has_input: bool) -> Process:
    container, given = found.container, found.given
    await _check_runs(container)
    await container.copy_in()
    terminal = None
    env = options.variables(given.get("Env"))
    if given.get("Tty"):
        terminal = streams.terminal_size(asked.get("ConsoleSize") or given.get("ConsoleSize"))
        env = terminal_variables(container.config) | env
    try:
        return await processes.spawn(
            container.sandbox,
            "member",
            found.argv,
            terminal,
            env=env or None,
            user=given.get("User") or None,
            cwd=given.get("WorkingDir") or None,
            stdin=None if terminal or has_input else b"",
        )
    except ProcessLookupError:
        raise _not_running(container) from None
