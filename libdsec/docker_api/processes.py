"""The requests by which a sandbox's processes are started and followed as Docker's are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Unpack

from libdsec import _commands, wire
from libdsec._commands import SpawnOptions
from libdsec._target import Target
from libdsec.process import Process
from libdsec.protocol import operations
from libdsec.results import Result, SandboxInfo, from_wire
from libdsec.sandbox import Sandbox

_END = 1 << 62


class Run(NamedTuple):
    """One start of a container: the id of its init process, and the time."""

    id: str
    started_at: float


@dataclass(frozen=True)
class Status:
    """What the node says of a container at one moment."""

    info: SandboxInfo
    runs: list[Run]
    """The oldest comes first."""
    result: Result | None
    """How the last run has ended, if it has."""
    note: str = ""

    @property
    def run_id(self) -> str | None:
        """The id of the last run."""
        return self.runs[-1].id if self.runs else None

    @property
    def is_running(self) -> bool:
        """This is also true while the container is paused."""
        return bool(self.runs) and self.result is None

    @property
    def is_paused(self) -> bool:
        return self.is_running and self.info.state == "paused"


async def status_of(sandbox: Sandbox, *, wait: bool = False, with_note: bool = False) -> Status:
    """Ask for a container's status. With `wait`, first wait until it does not run."""
    arguments = {"id": sandbox.id, "wait": wait, "with_note": with_note}
    reply = await sandbox._requester.call(operations.INIT_STATUS, arguments)
    return Status(
        info=from_wire(SandboxInfo, reply["info"]),
        runs=[Run(*each) for each in reply["runs"]],
        result=from_wire(Result, reply["result"]) if reply["result"] else None,
        note=reply["note"] or "",
    )


async def set_note(sandbox: Sandbox, note: str) -> SandboxInfo:
    return await sandbox._requester.call(operations.SET_NOTE, {"id": sandbox.id, "note": note})


def process_of(sandbox: Sandbox, process_id: str, pid: int = 0) -> Process:
    return Process(Target(sandbox._requester, sandbox.id, process_id), pid)


async def spawn(
    sandbox: Sandbox,
    role: Literal["init", "member"],
    argv: Sequence[str],
    terminal: tuple[int, int] | None,
    **options: Unpack[SpawnOptions],
) -> Process:
    """Start a container's command, or an exec, whose output is lossless."""
    arguments: dict[str, Any] = {
        "id": sandbox.id,
        "argv": _commands.to_argv(argv),
        "role": role,
        "live": role == "member",
    }
    if terminal:
        arguments["pty"] = terminal
    _commands.add_options(arguments, options, SpawnOptions)
    reply = await sandbox._requester.call(operations.SPAWN, arguments)
    return process_of(sandbox, reply["id"], reply["pid"])


class Piece(NamedTuple):
    """Bytes that a process has written to one stream."""

    stream: int
    time_ns: int
    data: bytes
    missed: int = 0
    """How many bytes before these the node no longer had."""


class Output:
    """Reads both outputs of a process, in the order in which they were written."""

    def __init__(self, sandbox: Sandbox, process_id: str) -> None:
        self._target = Target(sandbox._requester, sandbox.id, process_id)
        self._offsets = {wire.STDOUT: 0, wire.STDERR: 0}
        self.totals = (0, 0)
        """How much each stream had at the last read."""
        self.is_finished = False

    def has_reached(self, totals: tuple[int, int]) -> bool:
        return self._offsets[wire.STDOUT] >= totals[0] and self._offsets[wire.STDERR] >= totals[1]

    async def skip_all(self) -> None:
        """Pass over what has been written so far."""
        self._offsets = dict.fromkeys(self._offsets, _END)
        await self.read(wait=False)
        self._offsets = dict(zip(self._offsets, self.totals, strict=True))

    async def read(self, *, wait: bool) -> list[Piece]:
        """Return the next pieces. With `wait`, wait for one, or for the process's end."""
        reply = await self._target.call(
            operations.READ_BOTH,
            stdout_offset=self._offsets[wire.STDOUT],
            stderr_offset=self._offsets[wire.STDERR],
            wait=wait,
        )
        pieces = []
        for stream, time_ns, offset, data in reply["pieces"]:
            pieces.append(Piece(stream, time_ns, data, offset - self._offsets[stream]))
            self._offsets[stream] = offset + len(data)
        self.totals = reply["totals"]
        self.is_finished = reply["has_ended"] and self.has_reached(self.totals)
        return pieces
