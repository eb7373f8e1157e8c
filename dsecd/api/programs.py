"""From a request's arguments to what aether starts."""

import math
import shlex

from dsec.dsecd._native import lib
from dsec.dsecd.api import ops
from dsec.dsecd.api.registry import Arguments
from dsec.dsecd.sandboxes import common_checks
from dsec.dsecd.sandboxes.common_checks import MAX_WORD_BYTES
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.aether_frames import MAX_CHUNK, Program, Settings
from libdsec import checks, wire
from libdsec.errors import InvalidArgument

DEFAULT_OUTPUT_BYTES = 16 << 20
MAX_OUTPUT_BYTES = 1 << 30
MAX_SCRIPT_BYTES = 1 << 20
MAX_ARGUMENT_BYTES = (2 << 20) - (16 << 10)
"""For arguments and variables together, with 9 bytes for each: the kernel's, less some room."""

PROGRAM_FIELDS = ("cwd", "env", "user")
SETTINGS_FIELDS = ("timeout", "merge_stderr", "max_output_bytes", "live", "input")


def shell_arguments(script: bytes) -> list[bytes]:
    """The shell's arguments. A script too long to be one argument is passed as several."""
    if len(script) <= MAX_WORD_BYTES:
        return [b"-c", b"--", script] if script.startswith((b"-", b"+")) else [b"-c", script]
    parts = []
    while script:
        size = MAX_WORD_BYTES
        # Cut between characters: bytes 0x80 to 0xBF continue one.
        while size > MAX_WORD_BYTES - 3 and script[size : size + 1] and script[size] >> 6 == 2:
            size -= 1
        parts.append(script[:size])
        script = script[size:]
    joined = "".join(f"${{{number}}}" for number in range(1, len(parts) + 1))
    return [b"-c", f'eval "set --; {joined}"'.encode(), b"bash", *parts]


def script(arguments: Arguments) -> bytes:
    return checks.word("command", arguments.get("script"), MAX_SCRIPT_BYTES)


def words(sandbox: Sandbox, arguments: Arguments) -> tuple[int, list[bytes]]:
    """The flag that asks for a shell, if any, and the arguments."""
    if "script" in arguments:
        # Quoted, so that a mistake in it cannot swallow the command.
        init = sandbox.setup.shell_init and f"eval {shlex.quote(sandbox.setup.shell_init)}\n"
        return lib.OP_SHELL, shell_arguments(init.encode() + script(arguments))
    argv = checks.items("argv", arguments.get("argv"), wire.MAX_ITEMS)
    if not argv:
        raise InvalidArgument("argv is empty")
    return 0, [checks.word("an argument", word, MAX_WORD_BYTES) for word in argv]


def _as_text(variables: object) -> object:
    """A command's variables may be bytes."""

    def text(value: object) -> object:
        return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value

    if not isinstance(variables, dict):
        return variables
    return {text(name): text(value) for name, value in variables.items()}


def program(sandbox: Sandbox, arguments: Arguments, argv: list[bytes]) -> Program:
    variables = sandbox.setup.environment
    if sandbox.service_variables:
        variables = {**variables, **sandbox.service_variables}
    if "env" in arguments:
        variables = variables | common_checks.environment("env", _as_text(arguments["env"]))
    if "pty" in arguments:
        variables = {"TERM": "xterm-256color"} | variables
    texts = [
        f"{name}={value}".encode(errors="surrogateescape") for name, value in variables.items()
    ]
    if (size := sum([len(word) + 9 for word in argv + texts])) > MAX_ARGUMENT_BYTES:
        raise InvalidArgument(
            f"the arguments and variables take {size} bytes; the limit is {MAX_ARGUMENT_BYTES}"
        )
    cwd = ops.absolute(sandbox, "cwd", arguments.get("cwd", b"."), variables.get("HOME"))
    return Program(ops.user(arguments), cwd, argv, texts)


def settings(arguments: Arguments, flags: int = 0) -> tuple[Settings, bytes]:
    """They come with the first part of the input."""
    input_flags, data = ops.first_input(arguments)
    flags |= input_flags
    if checks.flag("merge_stderr", arguments.get("merge_stderr", False)):
        flags |= lib.OP_MERGE_STDERR
    most = arguments.get("max_output_bytes", DEFAULT_OUTPUT_BYTES)
    most = checks.integer("max_output_bytes", most, 0, MAX_OUTPUT_BYTES)
    head, tail = most - most // 2, most // 2
    if checks.flag("live", arguments.get("live", False)):
        flags |= lib.OP_LOSSLESS
        head, tail = 0, 2 * MAX_CHUNK
    timeout = checks.seconds("timeout", arguments["timeout"]) if "timeout" in arguments else 0
    return Settings(flags, math.ceil(timeout * 1000), head, tail), data
