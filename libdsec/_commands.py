"""The options of commands, and the call that gives a command's Result."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict, TypeVar

from libdsec import checks, wire
from libdsec._exchange import Source
from libdsec._inputs import Content, descriptor_of, plain, to_bytes, to_content, to_list
from libdsec._requester import Requester, attach_file, attach_input
from libdsec.errors import CommandFailed, InvalidArgument, OutputTruncated, Unavailable
from libdsec.protocol.entry import AnyOperation, Operation
from libdsec.results import Result

Text = str | bytes | os.PathLike[str]
"""Text is sent as UTF-8. Pass bytes, or use surrogate escapes, for anything else."""
OutputHandler = Callable[[Literal["stdout", "stderr"], bytes], object]
ResultT = TypeVar("ResultT", bound=Result)

_SHOWN_BYTES = 1000


class ProgramOptions(TypedDict, total=False):
    """Where, with which variables and as whom a program starts."""

    cwd: Text | None
    env: Mapping[str, str] | None
    """These are added to the sandbox's own variables."""
    user: str | int | None
    """A name or a uid, with an optional `:group`."""


class LimitOptions(TypedDict, total=False):
    """The limits on a command's time and output."""

    timeout: float | None
    """After this many seconds, the command's whole process tree is killed."""
    merge_stderr: bool
    """Both outputs share one pipe, and come back as stdout in their true order."""
    max_output_bytes: int | None
    """The limit for each stream, 16 MiB by default. Longer output keeps its head and its tail."""


class SpawnOptions(ProgramOptions, LimitOptions, total=False):
    """The keyword arguments of `Sandbox.spawn`."""

    stdin: Content | None
    """All of its input. By default the input stays open, for `write`."""


class SessionCommandOptions(LimitOptions, total=False):
    """The keyword arguments of `Session.run_shell`."""

    stdin: Content | None
    """By default the input is closed. A file or pipe that has a descriptor is read through it."""
    check: bool
    """Raise CommandFailed unless the exit code is 0."""
    on_truncate: Literal["keep", "raise"]
    on_output: OutputHandler | None
    """It gets all output as it is written, in place of the result. The command waits for it."""


class CommandOptions(ProgramOptions, SessionCommandOptions, total=False):
    """The keyword arguments of `Sandbox.run_shell` and `Sandbox.exec`."""


def to_argv(argv: Sequence[Text]) -> list[bytes]:
    if isinstance(argv, str | bytes):
        raise InvalidArgument("argv must be a list of words; use run_shell for shell text")
    return [to_bytes("argv", word) for word in to_list("argv", argv, "words")]


def add_options(
    arguments: dict[str, Any], options: Mapping[str, object], kind: Any
) -> Source | None:
    """Put options into a request's arguments, and return the source of any further input.

    `kind` is the TypedDict that lists the options that are allowed.
    """
    source = None
    for name, value in options.items():
        if name not in kind.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if value is None:
            continue
        if name == "stdin":
            if (fd := descriptor_of(name, value)) is not None:
                source = attach_file(arguments, fd)
            else:
                source = attach_input(arguments, to_content(name, value))
        elif name == "cwd":
            arguments[name] = to_bytes(name, value)
        elif name == "env" and isinstance(value, Mapping):
            arguments[name] = {to_bytes(name, k): to_bytes(name, v) for k, v in value.items()}
        elif name == "on_output":
            if not callable(value) or inspect.iscoroutinefunction(value):
                raise InvalidArgument("on_output must be a plain function, not an async one")
            arguments["live"] = True
        elif name == "check":
            checks.flag(name, plain(value))
        elif name != "on_truncate":
            arguments[name] = value
        elif value not in ("keep", "raise"):
            raise InvalidArgument(f'on_truncate must be "keep" or "raise", not {value!r}')
    return source


def checked(result: ResultT, check: bool | None) -> ResultT:
    """Return a result, unless it is a failure and the caller has asked for an error then."""
    if check and result.exit_code != 0:
        output = (result.stderr_bytes or result.stdout_bytes)[-_SHOWN_BYTES:]
        how = "" if result.outcome == "exited" else f" ({result.outcome})"
        # The sandbox wrote the output, and a traceback would put it on a terminal.
        ending = f"; its output ends with {output.decode(errors='replace')!r}" if output else ""
        raise CommandFailed(f"the command gave exit code {result.exit_code}{how}{ending}", result)
    return result


async def ask_for_result(
    requester: Requester,
    operation: AnyOperation,
    arguments: dict[str, Any],
    source: Source | None = None,
    on_output: OutputHandler | None = None,
) -> Result | None:
    """Make a call that replies with a Result, and add to that the output which came before it."""
    early: dict[int, list[bytes]] = {wire.STDOUT: [], wire.STDERR: []}

    async def sink(stream: int, data: wire.Buffer) -> None:
        if on_output is None:
            early[stream].append(bytes(data))
        else:
            on_output("stdout" if stream == wire.STDOUT else "stderr", bytes(data))

    def whole(result: Result) -> Result:
        if not early[wire.STDOUT] and not early[wire.STDERR]:
            return result
        return dataclasses.replace(
            result,
            stdout_bytes=b"".join([*early[wire.STDOUT], result.stdout_bytes]),
            stderr_bytes=b"".join([*early[wire.STDERR], result.stderr_bytes]),
        )

    try:
        reply: Result | None = await requester.call(operation, arguments, source=source, sink=sink)
    except Unavailable as error:
        error.result = error.result and whole(error.result)
        raise
    return None if reply is None else whole(reply)


async def run(
    requester: Requester,
    operation: Operation[Any, Result],
    arguments: dict[str, Any],
    options: SessionCommandOptions,
    kind: Any,
) -> Result:
    source = add_options(arguments, options, kind)
    result = await ask_for_result(requester, operation, arguments, source, options.get("on_output"))
    assert result is not None
    if result.truncated and options.get("on_truncate") == "raise":
        raise OutputTruncated("the command's output passed max_output_bytes", result)
    return checked(result, options.get("check"))
