"""The life of one container: its starts, its stops, what follows each exit, and its removal."""

import contextlib
import dataclasses
import errno
import json
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import anyio
from anyio.abc import TaskGroup

from libdsec.checks import MAX_SECONDS
from libdsec.client import DSecClient
from libdsec.docker_api import options, ports, processes, streams
from libdsec.docker_api.exchange import Peer
from libdsec.docker_api.local_records import LocalRecord, LocalRecords
from libdsec.docker_api.processes import Run, Status
from libdsec.docker_api.tasks import in_background
from libdsec.errors import DSecError, InvalidArgument, SandboxEnded, Unavailable, Unsupported
from libdsec.http_server import HttpError
from libdsec.local_sockets import Caller
from libdsec.process import Process
from libdsec.results import SandboxInfo
from libdsec.sandbox import Sandbox

NAME_LABEL = "docker.name"
"""The label of a sandbox that is a container, which has the container's name."""
KILLED = 137
LOG_BYTES = 64 << 20
NOTE_FORMAT = 1

_RUNS_KEPT = 8
_STOP_TIMEOUT_S = 10
_POLL_INTERVAL_S = 1
_SPOOL_TIMEOUT_S = 60
_REMOVAL_TIMEOUT_S = 10
_NEW_S = 0.01
_LINGER_S = 1
"""A container that removes itself stays this long, as clients count on reading its logs first."""

log = logging.getLogger("dsec.docker_api")


@dataclass(frozen=True)
class Surroundings:
    """What all containers share."""

    client: DSecClient
    records: LocalRecords
    tasks: TaskGroup
    forget: Callable[["Container"], None]
    """This is called once a container's sandbox has ended."""


class Container:
    """One container. The node has its state, and `last` is what the node last said of that."""

    def __init__(self, surroundings: Surroundings, status: Status) -> None:
        self._surroundings = surroundings
        self.id = status.info.id
        self.name = status.info.labels[NAME_LABEL]
        self.sandbox = Sandbox(surroundings.client._requester, self.id)
        self.last = status
        self._loaded_at = time.monotonic()
        note = json.loads(status.note or "{}")
        self.config: dict[str, Any] = note.get("config") or {}
        self.host_config: dict[str, Any] = note.get("host_config") or {}
        self._has_binds = bool(note.get("has_binds"))
        self.record = surroundings.records.load(self.id)
        self.ending: SandboxEnded | None = None
        self._fault: str | None = None
        self._publisher = ports.Publisher(self.sandbox, surroundings.tasks)
        self._changing = anyio.Lock()
        self._copying = anyio.Lock()
        self._changed = anyio.Event()
        self._readers = 0
        self._streams: set[Peer] = set()
        self._removal_is_awaited = False
        self._is_being_removed = False
        self._was_killed_by_removal = False

    @property
    def has_terminal(self) -> bool:
        return bool(self.config.get("Tty"))

    def _announce_change(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()

    async def _wait_for_change(self) -> None:
        """Wait for a change, but ask the node now and then, since other sockets announce none."""
        with anyio.move_on_after(_POLL_INTERVAL_S) as waiting:
            await self._changed.wait()
        if waiting.cancelled_caught or self.ending:
            await self.status()

    def check_caller(self, caller: Caller) -> None:
        """Refuse a user who would read or write the bound files with another user's rights."""
        if self.record and self.record.binds and caller.uid not in (0, self.record.caller.uid):
            raise HttpError(403, f"the container {self.name} has another user's bind mounts")

    # Faults.

    @property
    def fault(self) -> str | None:
        """The first fault of the platform that has touched it, after which no result counts."""
        return self._fault or _first_fault(self.last.info)

    async def look_for_faults(self) -> None:
        """Ask the node, since another call may have had the only report of a fault."""
        self._fault = self._fault or _first_fault(await self.sandbox.info())

    def check_no_fault(self) -> None:
        if self.fault:
            raise Unavailable(f"a fault of the platform has touched {self.name}: {self.fault}")

    def check_trusted(self) -> None:
        """Raise after a fault, and also if the client lacks what was written to a bind mount."""
        self.check_no_fault()
        if self.record and self.record.failure:
            raise HttpError(500, self.record.failure)

    async def note_error(self, error: DSecError) -> None:
        """Remember an ending or a fault, since a client may pass over one report of it."""
        if error.retryable:
            self._fault = self._fault or str(error)
        if isinstance(error, SandboxEnded) and not self.ending:
            self.ending = error
            self._surroundings.forget(self)
            if self.record:
                self._surroundings.records.remove(self.id)
                # An ended container is remembered for long, and its fingerprints are large.
                binds = [dataclasses.replace(each, shared={}) for each in self.record.binds]
                self.record = dataclasses.replace(self.record, binds=binds)
            self._announce_change()
            await self._publisher.close()

    # Its state.

    @property
    def is_brand_new(self) -> bool:
        """Whether it has never run, by what the node has said only a moment ago."""
        return not (self.last.runs or self.ending) and time.monotonic() < self._loaded_at + _NEW_S

    async def status(self, *, wait: bool = False) -> Status:
        """Ask the node. If the container has exited, first finish what follows from that."""
        known = self.last
        try:
            status = await processes.status_of(self.sandbox, wait=wait)
        except SandboxEnded as error:
            await self.note_error(error)
            raise
        self._fault = self._fault or _first_fault(status.info)
        if status.result:
            await self._settle(status.runs[-1])
        # Answers can overtake each other. That of an exit is final for its run.
        if self.last is known or (status.result and status.run_id == self.last.run_id):
            self.last = status
        return status

    async def _settle(self, run: Run) -> None:
        if not self.record:
            return
        async with self._copying:
            is_latest = run.id not in (each.id for each in self.last.runs[:-1])
            if self.record.settled_run == run.id or not is_latest:
                return
            await self._publisher.close()
            self.record.ports = []
            await self._copy_out()
            self.record.settled_run = run.id
            self._save()

    def exit_code(self, status: Status) -> int:
        self.check_trusted()
        return status.result.exit_code if status.result else 0

    def process_of(self, run: Run) -> Process:
        return processes.process_of(self.sandbox, run.id)

    async def running_process(self) -> Process:
        status = await self.status()
        if not status.is_running:
            raise HttpError(409, f"container {self.id} is not running")
        return self.process_of(status.runs[-1])

    # Its binds.

    def _save(self) -> None:
        if self.record and not self.ending:
            self._surroundings.records.save(self.id, self.record)

    async def _copy_out(self) -> None:
        """Copy changes out. A failure is remembered, since the client would lack its results."""
        assert self.record
        for bind in self.record.binds:
            try:
                await bind.copy_out(self.sandbox, self.record.caller)
            except (HttpError, InvalidArgument, Unsupported, OSError) as error:
                self.record.failure = f"the changes in {bind.target!r} are not copied: {error}"

    async def copy_out(self) -> None:
        if self.record and self.record.binds:
            async with self._copying:
                await self._copy_out()
                self._save()

    async def copy_in(self) -> None:
        if self._has_binds and not (self.record and self.record.binds):
            raise HttpError(409, "the container's bind mounts belong to the socket that made it")
        if self.record and self.record.binds:
            async with self._copying:
                for bind in self.record.binds:
                    await bind.copy_in(self.sandbox, self.record.caller)
                self._save()

    # Starting and stopping.

    async def start(self, caller: Caller) -> bool:
        """Start it, and return True, unless it runs already."""
        async with self._changing:
            return await self._start(caller)

    async def _start(self, caller: Caller) -> bool:
        # The node refuses a second init process, so a new container's status need not be asked.
        status = await self.status() if self.last.runs else self.last
        if status.is_paused:
            raise HttpError(409, "cannot start a paused container, try unpause instead")
        if status.is_running:
            return False
        if not self.config:
            raise HttpError(409, "the container's creation was cut short; remove it")
        self.check_trusted()
        await self.copy_in()
        bindings = ports.bindings_of(self.config, self.host_config)
        if bindings or self.host_config.get("AutoRemove"):
            self.record = self.record or LocalRecord(caller)
            self.record.ports = await self._publisher.open(bindings, self.record.caller)
            self._save()
        try:
            process = await self._spawn()
        except BaseException as error:
            await self._publisher.close()
            if isinstance(error, OSError) and error.errno == errno.EBUSY:
                return False
            raise
        runs = [*status.runs, Run(process.id, time.time())]
        self.last = dataclasses.replace(status, runs=runs, result=None)
        self._announce_change()
        if self.record:
            self._surroundings.tasks.start_soon(self._supervise)
        for old in runs[:-_RUNS_KEPT]:
            await self.process_of(old).close()
        if not process.pid:
            # Docker's client chooses its own exit code by these words, in lower case.
            result = await process.wait()
            raise HttpError(400, (result.stdout + result.stderr).strip().lower())
        return True

    async def _spawn(self) -> Process:
        terminal = None
        env = {}
        if self.has_terminal:
            terminal = streams.terminal_size(self.host_config.get("ConsoleSize"))
            env = terminal_variables(self.config)
        return await processes.spawn(
            self.sandbox,
            "init",
            options.argv_of(self.config),
            terminal,
            env=env,
            stdin=None if terminal or self.config.get("OpenStdin") else b"",
            max_output_bytes=LOG_BYTES,
        )

    async def stop(self, signal: str | int | None, timeout: float | None) -> bool:
        """Signal it, and kill it after the timeout. Return False if it was not running."""
        status = await self.status()
        if not status.is_running:
            return False
        if timeout is None:
            timeout = self.config.get("StopTimeout")
        timeout = _STOP_TIMEOUT_S if timeout is None else timeout
        process = self.process_of(status.runs[-1])
        with self.being_read():
            await process.send_signal(signal or signal_of(self.config.get("StopSignal")) or "TERM")
            with anyio.move_on_after(math.inf if timeout < 0 else timeout) as waiting:
                await processes.status_of(self.sandbox, wait=True)
            if waiting.cancelled_caught:
                await process.send_signal("KILL")
            await self.status(wait=True)
        return True

    async def restart(
        self, caller: Caller, signal: str | int | None, timeout: float | None
    ) -> None:
        async with self._changing:
            await self.stop(signal, timeout)
            await self._start(caller)

    async def remove(self, *, force: bool) -> None:
        await self._prepare_removal(force=force)
        self._is_being_removed = True
        try:
            await self._finish_streams()
            await self.sandbox.stop()
        finally:
            self._is_being_removed = False
        await self.note_error(_removed())
        self.ending = _removed()  # Even if it had been lost, its name is now simply unknown.

    async def _prepare_removal(self, *, force: bool) -> None:
        """See that it does not run, if any output or change to a bind would be lost otherwise."""
        had_failure = bool(self.record and self.record.failure)
        try:
            if force and (self._streams or (self.record and self.record.binds)):
                await self.stop("KILL", 0)
            elif not force and (await self.status()).is_running:
                raise HttpError(
                    409,
                    f'cannot remove container "/{self.name}": container is running: '
                    "stop the container before removing or force remove",
                )
        except SandboxEnded as error:
            if error.fault == "caller":
                raise
        if self.record and self.record.failure and not had_failure:
            raise HttpError(500, f"{self.record.failure}; a second removal discards them")

    async def _finish_streams(self) -> None:
        """Save all unread output. docker-py's `run` reads it only after it has asked to remove."""
        self._announce_change()
        with anyio.move_on_after(_SPOOL_TIMEOUT_S):
            while self._streams:
                for peer in self._streams:
                    peer.start_spooling()
                await self._changed.wait()

    # Waiting.

    @contextlib.contextmanager
    def being_read(self) -> Iterator[None]:
        """Keep it from removing itself during a block."""
        self._readers += 1
        try:
            yield
        finally:
            self._readers -= 1
            self._announce_change()

    @contextlib.contextmanager
    def streaming_to(self, peer: Peer) -> Iterator[None]:
        """Mark a block that passes output to a client. A removal lets it finish first."""
        with self.being_read():
            self._streams.add(peer)
            try:
                yield
            finally:
                self._streams.remove(peer)

    @contextlib.asynccontextmanager
    async def in_use(self) -> AsyncIterator[None]:
        """Keep it from counting as idle during a block, if it has an idle limit."""
        limit_s = self.last.info.ttl_running_stop

        async def keep_touching() -> None:
            while limit_s < MAX_SECONDS:
                await self._surroundings.client.attach(self.id)
                await anyio.sleep(limit_s / 3)

        async with in_background(keep_touching):
            yield

    async def next_run(self, known: Status) -> Run:
        """Wait until it has been started since it had that status, through any socket."""
        while self.last.run_id == known.run_id:
            await self._wait_for_change()
            if self._is_being_removed and self.last.run_id == known.run_id:
                raise _removed()
        return self.last.runs[-1]

    async def wait_for_exit(self) -> int:
        """Wait until it does not run, and return its exit code. It may have been removed."""
        with self.being_read():
            try:
                return self.exit_code(await self._status_at_exit())
            except SandboxEnded:
                return self._last_exit_code()

    async def _status_at_exit(self) -> Status:
        status = await self.status()
        try:
            return await self.status(wait=True) if status.is_running else status
        except SandboxEnded:
            self._was_killed_by_removal = True
            raise

    def _last_exit_code(self) -> int:
        """Return the exit code of a container whose sandbox has ended, if anyone has seen it."""
        self.check_trusted()
        if self.last.result:
            return self.last.result.exit_code
        if self._was_killed_by_removal:
            return KILLED
        raise _removed()

    async def wait_for_removal(self) -> int:
        self._removal_is_awaited = True
        self._announce_change()
        while not self.ending:
            with contextlib.suppress(SandboxEnded):
                if self.last.is_running:
                    await self._status_at_exit()
                else:
                    self.check_trusted()  # After a failed copy it does not remove itself.
                    await self._wait_for_change()
        # Docker gives 0 for a container that has never run.
        return self._last_exit_code() if self.last.runs else self.exit_code(self.last)

    # What follows an exit.

    async def resume_supervision(self) -> None:
        """Take over from an earlier server, which has left a local record."""
        assert self.record
        if self.last.is_running:
            try:
                await self._publisher.open(self.record.ports, self.record.caller)
            except HttpError as error:
                self.record.failure = error.message
        if self.last.runs:
            self._surroundings.tasks.start_soon(self._supervise)

    async def _supervise(self) -> None:
        """See to the end of a run, whether or not a client asks about it."""
        while not self.ending:
            try:
                status = await self.status(wait=True)
                if self.host_config.get("AutoRemove"):
                    await self._remove_itself(status)
                return
            except (DSecError, OSError) as error:
                if not self.ending:
                    log.warning("cannot follow a container", extra={"cause": str(error)})
                    await anyio.sleep(_POLL_INTERVAL_S)

    async def finish_removing_itself(self) -> bool:
        """Cut its lingering short, and return True once it has gone, if it is about to go."""
        status = await self.status()
        if not (self.record and self.host_config.get("AutoRemove") and status.result):
            return False
        with anyio.move_on_after(_REMOVAL_TIMEOUT_S), contextlib.suppress(DSecError, HttpError):
            await self.wait_for_removal()
        return self.ending is not None

    async def _remove_itself(self, status: Status) -> None:
        with anyio.move_on_after(_LINGER_S):
            while not self._removal_is_awaited:
                await self._changed.wait()
        while self._readers:
            await self._changed.wait()
        async with self._changing:
            is_unchanged = (await self.status()).run_id == status.run_id
            # Changes that could not be copied out stay, where `docker cp` can reach them.
            if is_unchanged and not (self.record and self.record.failure):
                await self.remove(force=True)


def _first_fault(info: SandboxInfo) -> str | None:
    return next((each.cause for each in info.platform_faults), None)


def _removed() -> SandboxEnded:
    return SandboxEnded("the container has been removed")


def signal_of(text: str | None) -> str | int | None:
    """Return a signal that is given by its name or its number, as the SDK takes it."""
    return int(text) if text and text.isdecimal() else text or None


def terminal_variables(config: dict[str, Any]) -> dict[str, str]:
    """Return the variable that Docker adds for a process with a terminal."""
    return {} if "TERM" in options.variables(config.get("Env")) else {"TERM": "xterm"}
