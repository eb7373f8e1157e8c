"""Turns a request for a command into the program and the settings that aether takes."""

import math
import shlex

from dsec.dsecd._native import lib
from dsec.dsecd.api import ops
from dsec.dsecd.sandboxes import commands
from dsec.dsecd.sandboxes.sandbox import Sandbox
from dsec.isolation.aether_frames import MAX_CHUNK, Program, Settings
from libdsec.protocol import requests


def words(sandbox: Sandbox, command: requests.Command) -> tuple[int, list[bytes]]:
    """Return the flag that asks for a shell, or 0, and the program's arguments."""
    if command.script is None:
        return 0, list(command.argv)
    # The sandbox's `shell_init` is quoted, so that a mistake in it cannot swallow the command.
    init = sandbox.setup.shell_init and f"eval {shlex.quote(sandbox.setup.shell_init)}\n"
    return lib.OP_SHELL, commands.shell_arguments(init.encode() + command.script)


def program(
    sandbox: Sandbox,
    options: requests.ProgramOptions,
    argv: list[bytes],
    *,
    has_terminal: bool = False,
) -> Program:
    return commands.program(
        sandbox,
        argv,
        env=options.env,
        cwd=options.cwd,
        user=ops.user(options.user),
        has_terminal=has_terminal,
    )


def settings(options: requests.CommandOptions, flags: int = 0) -> Settings:
    """Return a command's flags, its timeout, and how much of its output aether is to retain."""
    flags |= ops.input_flags(options)
    if options.merge_stderr:
        flags |= lib.OP_MERGE_STDERR
    timeout_ms = 0 if options.timeout is None else math.ceil(options.timeout * 1000)
    if options.live:
        return Settings(flags | lib.OP_LOSSLESS, timeout_ms, head=0, tail=2 * MAX_CHUNK)
    tail = options.max_output_bytes // 2
    return Settings(flags, timeout_ms, head=options.max_output_bytes - tail, tail=tail)
