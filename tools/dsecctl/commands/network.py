"""The `network` subcommand, which changes what a sandbox may reach."""

from typing import Any

import click

from dsec.tools.dsecctl.completion import sandbox_ids
from dsec.tools.dsecctl.connect import connect
from dsec.tools.dsecctl.options import network_options, take_rules


@click.command()
@network_options
@click.argument("id", shell_complete=sandbox_ids)
def network(id: str, **fields: Any) -> None:
    """Replace a sandbox's network rules. With no option, it goes offline.

    \b
    Example:
      dsecctl network --allow pypi --allow '*.example.com:443' 3fa9
    """
    with connect() as client:
        client.attach(id).set_network_rules(take_rules(fields))
