"""The subcommands on a sandbox's life: `create`, `inspect`, `pause`, `resume` and `stop`."""

import sys
from collections.abc import Callable
from typing import Any

import click

from dsec.tools.dsecctl import output
from dsec.tools.dsecctl.completion import image_names, sandbox_ids
from dsec.tools.dsecctl.connect import connect
from dsec.tools.dsecctl.options import (
    TAKES_A_COMMAND,
    command_words,
    sandbox_options,
    take_rules,
)
from dsec.tools.dsecctl.output import json_option
from libdsec import (
    InvalidArgument,
    NotFound,
    Paused,
    SandboxEnded,
    SandboxInfo,
)
from libdsec.args import BACKENDS
from libdsec.sync import DSecClient, Sandbox

# The run arguments that only one backend has, each with its option and that backend.
_BACKEND_OPTIONS = {
    "data_disk_mb": ("--data-disk", "microvm"),
    "firmware": ("--firmware", "vm"),
    "aether": ("--no-aether", "vm"),
}


def create_sandbox(client: DSecClient, image: str, user: str | None, **fields: Any) -> Sandbox:
    """Create a sandbox from the values of `sandbox_options`, and show any pull's progress."""
    with output.show_progress(image) as on_progress:
        rules = take_rules(fields)
        backend = fields.pop("backend") or "container"
        for name, (option, owner) in _BACKEND_OPTIONS.items():
            if fields[name] is None:
                del fields[name]
            elif backend != owner:
                raise click.UsageError(f"{option} needs --backend {owner}")
        args = BACKENDS[backend](image, init_user=user, network_rules=rules, **fields)
        sandbox: Sandbox = getattr(client, f"run_{backend}")(args, on_progress=on_progress)
        return sandbox


@click.command(context_settings=TAKES_A_COMMAND)
@sandbox_options
@click.option("--entrypoint", metavar="PROGRAM", help="It gets COMMAND as its arguments.")
@click.option("--image-entrypoint", is_flag=True, help="Run the image's own, as Docker does.")
@click.option("--health-cmd", "healthcheck", metavar="TEXT", help="Wait until this succeeds.")
@json_option
@click.argument("image", shell_complete=image_names)
@click.argument("command", nargs=-1)
def create(command: tuple[str, ...], image_entrypoint: bool, as_json: bool, **fields: Any) -> None:
    """Start a sandbox, and print its id. Any COMMAND is its main process.

    \b
    Examples:
      id=$(dsecctl create -m 2g --job eval debian)
      dsecctl create --health-cmd ': </dev/tcp/localhost/8000' debian -- python3 -m http.server
    """
    fields["entrypoint"] = fields["entrypoint"] or image_entrypoint or None
    main = command_words(command) or None
    with connect() as client:
        sandbox = create_sandbox(client, command=main, **fields)
        if as_json:
            output.print_json(sandbox.info())
        else:
            click.echo(sandbox.id)


def _for_each(ids: tuple[str, ...], action: Callable[[DSecClient, str], object]) -> int:
    """Apply `action` to each id, and return the exit code. One bad id does not stop the rest."""
    code = 0
    with connect() as client:
        for each in ids:
            try:
                action(client, each)
            except (NotFound, InvalidArgument, SandboxEnded) as error:
                output.complain(str(error))
                code = output.FAILURE
    return code


@click.command()
@click.option("--json", is_flag=True, expose_value=False, help="Print JSON, as it always does.")
@click.argument("ids", nargs=-1, required=True, shell_complete=sandbox_ids)
def inspect(ids: tuple[str, ...]) -> None:
    """Print sandboxes' state and settings, as a JSON list.

    \b
    Example:
      dsecctl inspect 3fa9
    """
    infos: list[SandboxInfo] = []
    code = _for_each(ids, lambda client, each: infos.append(client.inspect(each)))
    output.print_json(infos)
    sys.exit(code)


def _ids_or_job(function: Callable[..., None]) -> click.Command:
    """Make a subcommand that takes either the ids of sandboxes or `--job`."""
    function = click.argument("ids", nargs=-1, shell_complete=sandbox_ids)(function)
    function = click.option("--job", help="All of this job's, in place of ids.")(function)
    return click.command()(json_option(function))


def _act(
    on_one: Callable[[Sandbox], object],
    on_job: Callable[[DSecClient, str], object],
    ids: tuple[str, ...],
    job: str | None,
    as_json: bool,
) -> None:
    """Call `on_one` for each id, or `on_job` for the job, and exit.

    Print the ids of the sandboxes that were affected, or with `as_json`, their state afterwards.
    """
    if bool(ids) == (job is not None):
        raise click.UsageError("give ids, or else --job")
    infos: list[SandboxInfo] = []
    notes: set[str] = set()

    def report(client: DSecClient, done: list[str], outcome: object) -> None:
        if isinstance(outcome, Paused) and outcome.note and outcome.note not in notes:
            notes.add(outcome.note)
            output.complain(outcome.note)
        for each in done:
            if as_json:
                infos.append(client.inspect(each))
            else:
                click.echo(each)

    def act(client: DSecClient, name: str) -> None:
        if job is None:
            sandbox = client.attach(name)
            report(client, [sandbox.id], on_one(sandbox))
        else:
            members = [each.id for each in client.list(job=job)]
            report(client, members, on_job(client, job))

    code = _for_each(ids or (job or "",), act)
    if as_json:
        output.print_json(infos)
    sys.exit(code)


@_ids_or_job
def pause(**given: Any) -> None:
    """Freeze sandboxes, and push their memory out. Using one resumes it.

    \b
    Examples:
      dsecctl pause 3fa9 81c0
      dsecctl pause --job eval
    """
    _act(Sandbox.pause, DSecClient.pause_job, **given)


@_ids_or_job
def resume(**given: Any) -> None:
    """Let paused sandboxes run on.

    \b
    Example:
      dsecctl resume --job eval
    """
    _act(Sandbox.resume, DSecClient.resume_job, **given)


@_ids_or_job
def stop(**given: Any) -> None:
    """Stop sandboxes, and delete their files.

    \b
    Examples:
      dsecctl stop 3fa9 81c0
      dsecctl stop --job eval
    """
    _act(Sandbox.stop, DSecClient.stop_job, **given)
