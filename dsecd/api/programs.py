"""From a request's arguments to what aether starts."""

import math
import shlex

from dsec.dsecd._native import lib
from dsec.dsecd.api import ops
from dsec.dsecd.api.registry import Arguments
from dsec.dsecd.sandboxes import commands, common_checks
from dsec.dsecd.sandboxes.common_checks import MAX_WORD_BYTES
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.aether_frames import MAX_CHUNK, Program, Settings
from libdsec import checks, wire
from libdsec.errors import InvalidArgument

MAX_OUTPUT_BYTES = 1 << 30
MAX_SCRIPT_BYTES = 1 << 20

PROGRAM_FIELDS = ("cwd", "env", "user")
SETTINGS_FIELDS = ("timeout", "merge_stderr", "max_output_bytes", "live", "input")


def script(arguments: Arguments) -> bytes:
    return checks.word("command", arguments.get("script"), MAX_SCRIPT_BYTES)


def words(sandbox: Sandbox, arguments: Arguments) -> tuple[int, list[bytes]]:
    """The flag that asks for a shell, if any, and the arguments."""
    if "script" in arguments:
        # Quoted, so that a mistake in it cannot swallow the command.
        init = sandbox.setup.shell_init and f"eval {shlex.quote(sandbox.setup.shell_init)}\n"
        return lib.OP_SHELL, commands.shell_arguments(init.encode() + script(arguments))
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
    env = common_checks.environment("env", _as_text(arguments["env"])) if "env" in arguments else {}
    return commands.program(
        sandbox,
        argv,
        env=env,
        cwd=checks.word("cwd", arguments.get("cwd", b".")),
        user=ops.user(arguments),
        has_terminal="pty" in arguments,
    )


def settings(arguments: Arguments, flags: int = 0) -> tuple[Settings, bytes]:
    """They come with the first part of the input."""
    input_flags, data = ops.first_input(arguments)
    flags |= input_flags
    if checks.flag("merge_stderr", arguments.get("merge_stderr", False)):
        flags |= lib.OP_MERGE_STDERR
    most = arguments.get("max_output_bytes", commands.DEFAULT_OUTPUT_BYTES)
    most = checks.integer("max_output_bytes", most, 0, MAX_OUTPUT_BYTES)
    head, tail = most - most // 2, most // 2
    if checks.flag("live", arguments.get("live", False)):
        flags |= lib.OP_LOSSLESS
        head, tail = 0, 2 * MAX_CHUNK
    timeout = checks.seconds("timeout", arguments["timeout"]) if "timeout" in arguments else 0
    return Settings(flags, math.ceil(timeout * 1000), head, tail), data
