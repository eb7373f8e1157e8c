"""A handle on one sandbox."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, Unpack

from libdsec import _commands, ports, wire
from libdsec._commands import CommandOptions, ProgramOptions, SpawnOptions, Text, to_argv
from libdsec._exchange import ProgressHandler
from libdsec._files import FileCalls
from libdsec._inputs import Content, plain, to_bytes, to_content, to_files, to_list
from libdsec._link import Link
from libdsec._scripted_link import is_preemption
from libdsec._target import Target
from libdsec._vms import VmCalls
from libdsec.args import NetworkRules, rules_to_wire
from libdsec.errors import InvalidArgument, NotFound, SandboxEnded
from libdsec.ports import HttpOptions, PortConnection
from libdsec.process import Process
from libdsec.results import (
    Event,
    HttpResponse,
    Paused,
    ProcessInfo,
    Result,
    SandboxInfo,
    Snapshot,
    Stats,
    Verdict,
    from_wire,
)
from libdsec.session import Session
from libdsec.streams import OnGap, check_on_gap

_TERMINAL_SIZE = (24, 80)
_MAX_FETCHED_BYTES = 256 << 20


class Sandbox(FileCalls, VmCalls):
    """Leaving `async with sandbox:` stops it, unless it has a key and its caller is preempted."""

    def __init__(self, link: Link, id: str) -> None:
        self._link = link
        self.id = id
        self._is_detached = False

    def __repr__(self) -> str:
        return f"<Sandbox {self.id}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if not self._is_detached:
            await self._link.shielded(self._leave(any(map(is_preemption, exception))))

    async def _leave(self, is_preempted: bool) -> None:
        if not (is_preempted and (self._link.is_scripted or (await self.info()).key)):
            await self.stop()

    async def run_shell(self, command: str | bytes, **options: Unpack[CommandOptions]) -> Result:
        """Runs shell text in a fresh `bash -c`, or `sh -c` where the image has no bash.

        Cancelling the call ends the command.
        """
        arguments = {"id": self.id, "script": to_bytes("command", command)}
        return await _commands.run(self._link, "run", arguments, options, CommandOptions)

    async def exec(self, argv: Sequence[Text], **options: Unpack[CommandOptions]) -> Result:
        """Runs a program with no shell. Cancelling the call ends it."""
        arguments = {"id": self.id, "argv": to_argv(argv)}
        return await _commands.run(self._link, "run", arguments, options, CommandOptions)

    async def session(
        self, *, timeout: float | None = None, **options: Unpack[ProgramOptions]
    ) -> Session:
        """Starts a lasting shell. It and `shell_init` have `timeout` seconds, by default 120."""
        arguments: dict[str, Any] = {"id": self.id}
        if timeout is not None:
            arguments["timeout"] = timeout
        _commands.add_options(arguments, options, ProgramOptions)
        return await self.attach_session(await self._link.call("open_session", arguments))

    async def attach_session(self, id: str) -> Session:
        """A handle on a session by its id. If it is gone, its commands raise SessionEnded."""
        return Session(Target(self._link, self.id, id))

    async def spawn(
        self,
        argv: Sequence[Text],
        *,
        pty: bool | tuple[int, int] = False,
        lossless: bool = False,
        on_gap: OnGap = "raise",
        **options: Unpack[SpawnOptions],
    ) -> Process:
        """Starts a program, and returns once it runs.

        `pty` gives it a terminal, of 24 rows and 80 columns or the given ones. With `lossless` it
        waits for its output to be read, however long that takes.
        """
        check_on_gap(on_gap)
        arguments: dict[str, Any] = {"id": self.id, "argv": to_argv(argv), "live": lossless}
        if pty := plain(pty):
            arguments["pty"] = _TERMINAL_SIZE if pty is True else pty
        if _commands.add_options(arguments, options, SpawnOptions):
            raise InvalidArgument(
                f"spawn takes up to {wire.INLINE_BYTES} bytes as stdin, and no open file or pipe; "
                "use write()"
            )
        reply = await self._link.call("spawn", arguments)
        return Process(Target(self._link, self.id, reply["id"]), reply["pid"], on_gap=on_gap)

    async def processes(self, *, include_ended: bool = False) -> list[ProcessInfo]:
        """Those that `spawn` started, and the main one, oldest first."""
        rows = await self._link.rows("processes", {"id": self.id})
        return [from_wire(ProcessInfo, row) for row in rows if include_ended or row["running"]]

    async def attach_process(
        self, id: str, *, stdout_offset: int = 0, stderr_offset: int = 0, on_gap: OnGap = "raise"
    ) -> Process:
        """A handle on a process, running or ended. The main process has the id "main"."""
        check_on_gap(on_gap)
        for info in await self.processes(include_ended=True):
            if info.id == id:
                target = Target(self._link, self.id, id)
                return Process(target, info.pid, (stdout_offset, stderr_offset), on_gap)
        raise NotFound(f"the sandbox has no process {id!r}, or no longer")

    async def connect(self, port: int) -> PortConnection:
        """A TCP connection to the sandbox's own 127.0.0.1, or else its ::1."""
        return await ports.connect(self._link, self.id, port)

    async def http(
        self, method: str, port: int, path: str = "/", **options: Unpack[HttpOptions]
    ) -> HttpResponse:
        """One request to that port. Any status is a response, and no redirect is followed."""
        return await ports.http(self._link, self.id, method, port, path, options)

    async def info(self) -> SandboxInfo:
        """Also answers after the sandbox has ended. It does not count as activity."""
        return from_wire(SandboxInfo, await self._link.call("info", {"id": self.id}))

    async def stats(self, *, disk: bool = True) -> Stats:
        """It does not count as activity. The disk takes time to measure, so it can be left out."""
        return from_wire(Stats, await self._link.call("stats", {"id": self.id, "disk": disk}))

    async def pause(self) -> Paused:
        """Freezes it and pushes its memory out. Any call that needs it resumes it."""
        return from_wire(Paused, await self._link.call("pause", {"id": self.id}))

    async def resume(self) -> None:
        """Brings its memory back, and lets it run on. It does nothing to one that is running."""
        await self._link.call("resume", {"id": self.id})

    async def pack_diff(
        self,
        name: str,
        *,
        exclude: Sequence[str] = (),
        keep: Sequence[str] = (),
        on_progress: ProgressHandler | None = None,
    ) -> Snapshot:
        """Stores its disk as an image, less build residue and what `exclude` matches.

        `keep` matches what is not to be taken for residue.
        """
        arguments = {"id": self.id, "name": name, "exclude": exclude, "keep": keep}
        reply = await self._link.call("pack_diff", arguments, on_progress=on_progress)
        return from_wire(Snapshot, reply)

    async def fork(
        self, count: int, processes: bool = False, *, timeout: float | None = None
    ) -> list["Sandbox"]:
        """New sandboxes with its settings, and what its disk holds now. It makes all, or none."""
        arguments = {"id": self.id, "count": count, "processes": processes, "timeout": timeout}
        return [Sandbox(self._link, id) for id in await self._link.call("fork", arguments)]

    async def set_network_rules(self, rules: NetworkRules) -> None:
        """Replaces its rules. They hold when it returns, for open connections too."""
        await self._link.call("set_network_rules", {"id": self.id, "rules": rules_to_wire(rules)})

    async def verify(
        self,
        command: str | bytes,
        *,
        paths: Sequence[Text],
        layers: Sequence[str] = (),
        exclude: Sequence[str] = (),
        files: Mapping[str, Content] | None = None,
        fetch_files: Sequence[str] = (),
        reveal: Sequence[str] = (),
        network_rules: NetworkRules | None = None,
        qos: Literal["best_effort", "latency_sensitive"] | None = None,
        **options: Unpack[CommandOptions],
    ) -> Verdict:
        """Runs shell text in a fresh sandbox that has only this one's changes under `paths`.

        `layers` and then `files` go on top, and this sandbox never holds them. Its `hidden_paths`
        stay hidden there, but for those in `reveal`. `qos` is the grader's CPU class, by default
        this sandbox's own.
        """
        paths = to_list("paths", paths, "paths")
        fetch_files = to_list("fetch_files", fetch_files, "paths")
        contents = {path: to_content("a file", each) for path, each in to_files(files).items()}
        arguments = {
            "id": self.id,
            "script": to_bytes("command", command),
            "paths": [to_bytes("paths", each) for each in paths],
            "layers": layers,
            "exclude": exclude,
            "reserved": [to_bytes("a file's path", each) for each in (*contents, *fetch_files)],
            "reveal": reveal,
            "network_rules": rules_to_wire(network_rules),
        }
        if qos is not None:
            arguments["qos"] = qos
        if "refusal" in (made := await self._link.call("verify", arguments)):
            return Verdict(125, "ungradable", b"", made["refusal"].encode(), False, 0, 0, 0, 0)
        async with Sandbox(self._link, made["id"]) as grader:
            for path, content in contents.items():
                await grader.write_file(path, content, user=0)
            result, fetched = await grader.run_shell(command, **options), {}
            for path in fetch_files:
                with contextlib.suppress(OSError):  # submitted code can make it anything
                    fetched[path] = await grader.read_file(
                        path, user=0, max_bytes=_MAX_FETCHED_BYTES
                    )
        return Verdict(**vars(result), files=fetched, grader_id=grader.id)

    async def events(self) -> list[Event]:
        """What it has tried and been refused, oldest first. It also answers after its end."""
        try:
            rows = await self._link.call("events", {"id": self.id})
        except SandboxEnded:  # which a script is told of any call that is new
            rows = await self._link.unscripted.call("events", {"id": self.id})
        return [from_wire(Event, row) for row in rows]

    async def detach(self) -> None:
        """Leaving its `with` block will not stop it."""
        self._is_detached = True

    async def stop(self) -> None:
        """Returns once every process in it is gone. Stopping an ended sandbox does nothing."""
        await self._link.call("stop", {"id": self.id})
