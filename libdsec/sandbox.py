"""A handle on one sandbox."""

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, Unpack

from libdsec import _commands, ports, wire
from libdsec._commands import CommandOptions, ProgramOptions, SpawnOptions, Text, to_argv
from libdsec._exchange import ProgressHandler
from libdsec._files import FileCalls
from libdsec._inputs import Content, plain, to_bytes, to_content, to_files, to_list
from libdsec._replay_session import is_preemption
from libdsec._requester import Requester
from libdsec._required_tests import MAX_REPORT_BYTES, RequiredTests, hooks_among, record_verdict
from libdsec._target import Target
from libdsec._vms import VmCalls
from libdsec.args import NetworkRules, rules_to_wire
from libdsec.diffs import Change, change_from_wire
from libdsec.errors import InvalidArgument, NotFound, SandboxEnded
from libdsec.ports import HttpOptions, PortConnection
from libdsec.process import Process
from libdsec.protocol import operations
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
    ungradable,
)
from libdsec.session import Session
from libdsec.streams import OnGap, check_on_gap

_TERMINAL_SIZE = (24, 80)
_MAX_FETCHED_BYTES = 256 << 20


class Sandbox(FileCalls, VmCalls):
    """A handle on one sandbox, through which its commands, files and ports are reached.

    Leaving `async with sandbox:` stops it, unless it has a key and its caller is preempted.
    """

    def __init__(self, requester: Requester, id: str) -> None:
        self._requester = requester
        self.id = id
        self._is_detached = False

    def __repr__(self) -> str:
        return f"<Sandbox {self.id}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if not self._is_detached:
            await self._requester.transport.shielded(
                self._leave(any(map(is_preemption, exception)))
            )

    async def _leave(self, is_preempted: bool) -> None:
        if not (is_preempted and (self._requester.is_replay_session or (await self.info()).key)):
            await self.stop()

    async def run_shell(self, command: str | bytes, **options: Unpack[CommandOptions]) -> Result:
        """Run shell text in a fresh `bash -c`, or `sh -c` where the image has no bash.

        Cancelling the call ends the command.
        """
        arguments = {"id": self.id, "script": to_bytes("command", command)}
        return await _commands.run(
            self._requester, operations.RUN, arguments, options, CommandOptions
        )

    async def exec(self, argv: Sequence[Text], **options: Unpack[CommandOptions]) -> Result:
        """Run a program with no shell. Cancelling the call ends it."""
        arguments = {"id": self.id, "argv": to_argv(argv)}
        return await _commands.run(
            self._requester, operations.RUN, arguments, options, CommandOptions
        )

    async def session(
        self, *, timeout: float | None = None, **options: Unpack[ProgramOptions]
    ) -> Session:
        """Start a lasting shell. It and `shell_init` have `timeout` seconds, by default 120."""
        arguments: dict[str, Any] = {"id": self.id}
        if timeout is not None:
            arguments["timeout"] = timeout
        _commands.add_options(arguments, options, ProgramOptions)
        return await self.attach_session(
            await self._requester.call(operations.OPEN_SESSION, arguments)
        )

    async def attach_session(self, id: str) -> Session:
        """Return a handle on a session. If that is gone, its commands raise SessionEnded."""
        return Session(Target(self._requester, self.id, id))

    async def spawn(
        self,
        argv: Sequence[Text],
        *,
        pty: bool | tuple[int, int] = False,
        lossless: bool = False,
        on_gap: OnGap = "raise",
        **options: Unpack[SpawnOptions],
    ) -> Process:
        """Start a program, and return once it runs.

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
        reply = await self._requester.call(operations.SPAWN, arguments)
        return Process(Target(self._requester, self.id, reply["id"]), reply["pid"], on_gap=on_gap)

    async def processes(self, *, include_ended: bool = False) -> list[ProcessInfo]:
        """Return the processes that `spawn` started, and the main one, oldest first."""
        rows = await self._requester.rows(operations.PROCESSES, {"id": self.id})
        return [from_wire(ProcessInfo, row) for row in rows if include_ended or row["running"]]

    async def attach_process(
        self, id: str, *, stdout_offset: int = 0, stderr_offset: int = 0, on_gap: OnGap = "raise"
    ) -> Process:
        """Return a handle on a process, running or ended. The main process has the id "main"."""
        check_on_gap(on_gap)
        for info in await self.processes(include_ended=True):
            if info.id == id:
                target = Target(self._requester, self.id, id)
                return Process(target, info.pid, (stdout_offset, stderr_offset), on_gap)
        raise NotFound(f"the sandbox has no process {id!r}, or no longer")

    async def connect(self, port: int) -> PortConnection:
        """Open a TCP connection to the sandbox's own 127.0.0.1, or else to its ::1."""
        return await ports.connect(self._requester, self.id, port)

    async def http(
        self, method: str, port: int, path: str = "/", **options: Unpack[HttpOptions]
    ) -> HttpResponse:
        """Make an HTTP request to a port. Any status is a response. No redirect is followed."""
        return await ports.http(self._requester, self.id, method, port, path, options)

    async def info(self) -> SandboxInfo:
        """Return the sandbox's state and settings, also after its end. This is not activity."""
        return await self._requester.call(operations.INFO, {"id": self.id})

    async def stats(self, *, disk: bool = True) -> Stats:
        """Return what the sandbox has used. This does not count as activity.

        The disk takes time to measure, so it can be left out.
        """
        return await self._requester.call(operations.STATS, {"id": self.id, "disk": disk})

    async def pause(self) -> Paused:
        """Freeze the sandbox and push its memory out. Any call that needs it resumes it."""
        return await self._requester.call(operations.PAUSE, {"id": self.id})

    async def resume(self) -> None:
        """Bring the sandbox's memory back, and let it run on. A running one is left as it is."""
        await self._requester.call(operations.RESUME, {"id": self.id})

    async def pack_diff(
        self,
        name: str,
        *,
        exclude: Sequence[str] = (),
        keep: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        workdir: str | None = None,
        user: str | int | None = None,
        entrypoint: str | Sequence[str] | None = None,
        command: str | Sequence[str] | None = None,
        on_progress: ProgressHandler | None = None,
    ) -> Snapshot:
        """Store the sandbox's disk as an image, less build residue and what `exclude` matches.

        `keep` matches what is not to be taken for residue. The other arguments change the settings
        that the new image takes over from the sandbox's image.
        """
        arguments: dict[str, Any] = {"id": self.id, "name": name, "exclude": exclude, "keep": keep}
        settings = {
            "env": env,
            "workdir": workdir,
            "user": user,
            "entrypoint": entrypoint,
            "command": command,
        }
        arguments |= {key: value for key, value in settings.items() if value is not None}
        return await self._requester.call(operations.PACK_DIFF, arguments, on_progress=on_progress)

    async def fork(
        self,
        count: int,
        processes: bool = False,
        *,
        timeout: float | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> list["Sandbox"]:
        """Make sandboxes with this one's settings and what its disk holds now: all, or none.

        `labels` are added to those that they take over.
        """
        arguments: dict[str, Any] = {
            "id": self.id,
            "count": count,
            "processes": processes,
            "timeout": timeout,
        }
        if labels is not None:
            arguments["labels"] = labels
        return [
            Sandbox(self._requester, id)
            for id in await self._requester.call(operations.FORK, arguments)
        ]

    async def set_network_rules(self, rules: NetworkRules) -> None:
        """Replace the network rules. They hold when this returns, for open connections too."""
        await self._requester.call(
            operations.SET_NETWORK_RULES, {"id": self.id, "rules": rules_to_wire(rules)}
        )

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
        required_tests: Sequence[str] | None = None,
        junit_report: str | Sequence[str] | None = None,
        keep_hooks: Sequence[str] = (),
        starting_files: Mapping[str, Content] | None = None,
        **options: Unpack[CommandOptions],
    ) -> Verdict:
        """Run shell text in a fresh sandbox that has only this one's changes under `paths`.

        `layers` and then `files` go on top, and this sandbox never holds them. Its `hidden_paths`
        stay hidden there, but for those in `reveal`. `qos` is the grader's CPU class, by default
        this sandbox's own.

        With `required_tests`, the verdict fails unless the command writes a `junit_report` in which
        each of them has passed. Changes to test hooks, such as a `conftest.py`, are then left out,
        but for those that a pattern in `keep_hooks` matches. `starting_files` are those that you
        wrote here before the agent began, so that the hooks among them do not count as its own.
        """
        paths = to_list("paths", paths, "paths")
        fetch_files = to_list("fetch_files", fetch_files, "paths")
        contents = {path: to_content("a file", each) for path, each in to_files(files).items()}
        starting_hooks = hooks_among(starting_files)
        required = None
        if required_tests is not None or junit_report is not None:
            required = RequiredTests(required_tests, junit_report)
        reports = required.reports if required else []
        reserved = (*contents, *fetch_files, *reports)
        arguments = {
            "id": self.id,
            "script": to_bytes("command", command),
            "paths": [to_bytes("paths", each) for each in paths],
            "layers": layers,
            "exclude": exclude,
            "reserved": [to_bytes("a file's path", each) for each in reserved],
            "reveal": reveal,
            "network_rules": rules_to_wire(network_rules),
        }
        if qos is not None:
            arguments["qos"] = qos
        if required:
            arguments |= {"keep_hooks": keep_hooks, "awaits_report": True}
        if starting_hooks:
            arguments["starting_hooks"] = [[*each] for each in starting_hooks.items()]
        made = await self._requester.call(operations.VERIFY, arguments)
        check = options.pop("check", False)
        if "refusal" in made:
            missing = dict.fromkeys(required.names if required else (), "missing")
            verdict = Verdict(**vars(ungradable(made["refusal"])), failed_tests=missing)
            return _commands.checked(verdict, check)

        failed_tests: dict[str, str] = {}
        async with Sandbox(self._requester, made["id"]) as grader:
            restored = itertools.compress(starting_hooks.items(), made.get("restore", ()))
            for hook, content in restored:
                await grader.write_file(hook, content, user=0)
            for path, content in contents.items():
                await grader.write_file(path, content, user=0)
            if stale := await grader._fetch(reports, MAX_REPORT_BYTES):
                raise InvalidArgument(
                    f"the grader has {min(stale)} before its command has run; "
                    "choose another path for junit_report"
                )
            result = await grader.run_shell(command, **options)
            fetched = await grader._fetch(fetch_files, _MAX_FETCHED_BYTES)
            if required:
                written = await grader._fetch(reports, MAX_REPORT_BYTES)
                judge = functools.partial(required.judge, result, written)
                result, failed_tests = await self._requester.transport.blocking(judge)
                await record_verdict(self._requester, grader.id, result)
        hooks = made.get("hooks", {})
        verdict = Verdict(
            **vars(result),
            files=fetched,
            grader_id=grader.id,
            failed_tests=failed_tests,
            changed_hooks=[*hooks],
            left_out_hooks=[path for path, is_left_out in hooks.items() if is_left_out],
        )
        return _commands.checked(verdict, check)

    async def _fetch(self, paths: Sequence[str], max_bytes: int) -> dict[str, bytes]:
        """Read those of a grader's paths that are plain files of up to `max_bytes`."""
        fetched = {}
        for path in paths:
            with contextlib.suppress(OSError):  # Submitted code can make the path anything.
                fetched[path] = await self.read_file(path, user=0, max_bytes=max_bytes)
        return fetched

    async def record_reward(self, value: float, /, **details: Any) -> None:
        """Note the trainer's reward in the sandbox's log and its job, also after its end.

        `details` are logged with it, and may be anything that JSON can hold. The last call counts.
        """
        value = plain(value)
        arguments = {"id": self.id, "value": int(value) if type(value) is bool else value}
        await self._requester.call(operations.RECORD_REWARD, arguments | {"details": details})

    async def diff(self, paths: Sequence[Text] = (), *, patch: bool = False) -> list[Change]:
        """Return what has changed since the image, under `paths` or anywhere, in order of path.

        With `patch`, each change has its text. After the end, this needs `keep_disk`.
        """
        encoded = [to_bytes("paths", each) for each in to_list("paths", paths or (), "paths")]
        arguments = {"id": self.id, "paths": encoded, "with_content": patch}
        rows = await self._requester.rows(operations.DIFF, arguments)
        return [change_from_wire(row, with_patch=patch) for row in rows]

    async def events(self) -> list[Event]:
        """Return what the sandbox has tried and been refused, oldest first, also after its end."""
        try:
            return await self._requester.call(operations.EVENTS, {"id": self.id})
        except SandboxEnded:  # A replay session is told this of any call that is not in the log.
            outside_session = Requester(self._requester.transport)
            return await outside_session.call(operations.EVENTS, {"id": self.id})

    async def detach(self) -> None:
        """Let the sandbox live on when its `with` block is left."""
        self._is_detached = True

    async def stop(self) -> None:
        """Stop the sandbox, unless it has ended, and wait until all its processes are gone."""
        await self._requester.call(operations.STOP, {"id": self.id})
