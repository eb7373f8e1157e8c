"""The `rollout` subcommands, which list and remove the rollouts that a node still holds."""

import click

from dsec.tools.dsecctl import output
from dsec.tools.dsecctl.connect import connect
from libdsec import RolloutInfo


@click.group()
def rollout() -> None:
    """See and remove the rollouts that have not been collected.

    \b
    Example:
      dsecctl rollout rm $(dsecctl rollout ls -q --job eval)
    """


@rollout.command()
@click.option("-q", "--quiet", is_flag=True, help="Print only ids.")
@click.option("--job", help="Only this job's.")
@output.json_option
def ls(quiet: bool, job: str | None, as_json: bool) -> None:
    """List rollouts.

    \b
    Example:
      dsecctl rollout ls --job eval
    """

    def row(info: RolloutInfo) -> list[str]:
        if info.has_ended:
            state = "ended"
        elif info.waiting:
            state = "waiting"
        else:
            state = "running"
        age = output.age(info.created_at)
        return [info.id[:12], age, state, str(info.model_calls), info.job or "", info.key or ""]

    with connect() as client:
        infos = client.list_rollouts(job=job)
    if as_json:
        output.print_json(infos)
    elif quiet:
        for info in infos:
            click.echo(info.id)
    else:
        output.print_table(["ID", "CREATED", "STATE", "CALLS", "JOB", "KEY"], map(row, infos))


@rollout.command()
@click.argument("ids", nargs=-1, required=True)
def rm(ids: tuple[str, ...]) -> None:
    """Stop rollouts and their sandboxes, and delete their results and model calls.

    \b
    Example:
      dsecctl rollout rm 3fa9
    """
    with connect() as client:
        for each in ids:
            found = client.attach_rollout(each)
            found.remove()
            click.echo(found.id)
