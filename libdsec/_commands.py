"""The options of commands, and the exchange that gives a Result."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from libdsec import wire
from libdsec._exchange import Source
from libdsec._inputs import Content, descriptor_of, to_bytes, to_content, to_list
from libdsec._link import Link, attach_file, attach_input
from libdsec.errors import InvalidArgument, OutputTruncated, Unavailable
from libdsec.results import Result, from_wire

Text = str | bytes | os.PathLike[str]
"""Text is sent as UTF-8. Pass bytes, or use surrogate escapes, for anything else."""
OutputHandler = Callable[[Literal["stdout", "stderr"], bytes], object]


class ProgramOptions(TypedDict, total=False):
    cwd: Text | None
    env: Mapping[str, str] | None
    """Added to the sandbox's own."""
    user: str | int | None
    """A name or a uid, with an optional `:group`."""


class LimitOptions(TypedDict, total=False):
    timeout: float | None
    """Seconds. When they pass, the command's whole process tree is killed."""
    merge_stderr: bool
    """Both outputs share one pipe, and come back as stdout in their true order."""
    max_output_bytes: int | None
    """For each stream; 16 MiB by default. Longer output keeps its head and its tail."""


class SpawnOptions(ProgramOptions, LimitOptions, total=False):
    stdin: Content | None
    """All of its input. By default the input stays open, for `write`."""


class SessionCommandOptions(LimitOptions, total=False):
    stdin: Content | None
    """By default the input is closed. A file or pipe that has a descriptor is read through it."""
    on_truncate: Literal["keep", "raise"]
    on_output: OutputHandler | None
    """Gets all the output as it is written, in place of the result. The command waits for it."""


class CommandOptions(ProgramOptions, SessionCommandOptions, total=False):
    pass


def to_argv(argv: Sequence[Text]) -> list[bytes]:
    if isinstance(argv, str | bytes):
        raise InvalidArgument("argv must be a list of words; use run_shell for shell text")
    return [to_bytes("argv", word) for word in to_list("argv", argv, "words")]


def add_options(
    arguments: dict[str, Any], options: Mapping[str, object], kind: Any
) -> Source | None:
    """`kind` is the TypedDict that lists them. Returns the source of any further input."""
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
        elif name != "on_truncate":
            arguments[name] = value
        elif value not in ("keep", "raise"):
            raise InvalidArgument(f'on_truncate must be "keep" or "raise", not {value!r}')
    return source


async def ask_for_result(
    link: Link,
    operation: str,
    arguments: dict[str, Any],
    source: Source | None = None,
    on_output: OutputHandler | None = None,
) -> Result | None:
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
        reply = await link.call(operation, arguments, source=source, sink=sink)
    except Unavailable as error:
        error.result = error.result and whole(error.result)
        raise
    return None if reply is None else whole(from_wire(Result, reply))


async def run(
    link: Link, operation: str, arguments: dict[str, Any], options: SessionCommandOptions, kind: Any
) -> Result:
    source = add_options(arguments, options, kind)
    result = await ask_for_result(link, operation, arguments, source, options.get("on_output"))
    assert result is not None
    if result.truncated and options.get("on_truncate") == "raise":
        raise OutputTruncated("the command's output passed max_output_bytes", result)
    return result
