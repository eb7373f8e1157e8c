"""The subcommands that run a command: `run` in a new sandbox, and `exec` in one that exists."""

import os
import sys
from typing import Any, NoReturn

import click

from dsec.tools.dsecctl import output
from dsec.tools.dsecctl.commands.sandboxes import create_sandbox
from dsec.tools.dsecctl.completion import image_names, sandbox_ids
from dsec.tools.dsecctl.connect import connect
from dsec.tools.dsecctl.options import (
    TAKES_A_COMMAND,
    command_options,
    command_words,
    process_options,
    sandbox_options,
)
from dsec.tools.dsecctl.terminal import run_in_terminal
from libdsec.sync import Sandbox


def _argv(words: tuple[str, ...]) -> list[bytes]:
    argv = command_words(words)
    if not argv:
        raise click.UsageError("give a command to run, such as `-- echo hello`")
    return [os.fsencode(word) for word in argv]


def _write_output(stream: str, data: bytes) -> None:
    target = (sys.stdout if stream == "stdout" else sys.stderr).buffer
    target.write(data)
    target.flush()


def _execute(
    sandbox: Sandbox, argv: list[bytes], interactive: bool, tty: bool, as_json: bool, **options: Any
) -> NoReturn:
    """Run a command, show its output, and exit with its exit code."""
    if tty and as_json:
        raise click.UsageError("--tty and --json do not go together")
    if tty:
        result = run_in_terminal(sandbox, argv, interactive, **options)
    else:
        result = sandbox.exec(
            argv,
            stdin=sys.stdin.buffer if interactive and sys.stdin else None,
            on_output=None if as_json else _write_output,
            **options,
        )
    output.exit_with(result, as_json)


@click.command(context_settings=TAKES_A_COMMAND)
@sandbox_options
@command_options
@click.option("--rm", is_flag=True, hidden=True, expose_value=False)  # as in Docker; always on
@click.argument("image", shell_complete=image_names)
@click.argument("command", nargs=-1)
def run(
    command: tuple[str, ...],
    interactive: bool,
    tty: bool,
    timeout: float | None,
    as_json: bool,
    **fields: Any,
) -> None:
    """Run a command in a new sandbox, and remove it.

    If no daemon is running, a private one is started, which needs root.

    \b
    Examples:
      dsecctl run debian -- echo hello
      dsecctl run -m 512m --timeout 60 debian -- python3 -c 'print(6 * 7)'
      dsecctl run -it debian -- bash
      dsecctl run -i debian -- python3 - < script.py
    """
    argv = _argv(command)
    with connect(or_embedded=True) as client, create_sandbox(client, **fields) as sandbox:
        _execute(sandbox, argv, interactive, tty, as_json, timeout=timeout)


@click.command("exec", context_settings=TAKES_A_COMMAND)
@process_options
@command_options
@click.argument("id", shell_complete=sandbox_ids)
@click.argument("command", nargs=-1)
def execute(id: str, command: tuple[str, ...], workdir: str | None, **options: Any) -> None:
    """Run a command in a sandbox. A unique prefix of its id will do.

    \b
    Examples:
      dsecctl exec -it 3fa9 -- bash
      dsecctl exec -u nobody -w /tmp 3fa9 -- ls -l
    """
    argv = _argv(command)
    with connect() as client:
        _execute(client.attach(id), argv, cwd=workdir, **options)
