"""The subcommand `ps`. Scripts call it often, so it imports only the part of the SDK that lists."""

from typing import Any

import click

from dsec.tools.dsecctl import output
from dsec.tools.dsecctl.output import json_option
from dsec.tools.dsecctl.pairs import pairs_option
from libdsec._base_client import BaseClient
from libdsec._blocking_transport import BlockingTransport, run
from libdsec.results import SandboxInfo


async def _list(filters: dict[str, Any]) -> list[SandboxInfo]:
    address = click.get_current_context().find_root().obj
    async with BaseClient(address, transport=BlockingTransport()) as client:
        return await client.list(**filters)


@click.command()
@click.option("-a", "--all", "include_ended", is_flag=True, help="Include ended sandboxes.")
@click.option("-q", "--quiet", is_flag=True, help="Print only ids.")
@click.option("--job", help="Only this job's.")
@pairs_option("-l", "--label", "labels", help="Only those with this label.")
@json_option
def ps(quiet: bool, as_json: bool, **filters: Any) -> None:
    """List sandboxes.

    \b
    Example:
      dsecctl stop $(dsecctl ps -q --job eval)
    """

    def row(info: SandboxInfo) -> list[str]:
        state = f"ended ({info.reason})" if info.reason else info.state
        return [
            info.id[:12],
            info.container_image,
            output.age(info.created_at),
            state,
            info.job or "",
        ]

    infos = run(_list(filters))
    if as_json:
        output.print_json(infos)
    elif quiet:
        for info in infos:
            click.echo(info.id)
    else:
        output.print_table(["ID", "IMAGE", "CREATED", "STATE", "JOB"], map(row, infos))
