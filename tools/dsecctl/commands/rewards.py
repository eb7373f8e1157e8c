"""The subcommands that help to trust a reward: `verify` and `events`."""

from typing import Any

import click

from dsec.tools.dsecctl import output
from dsec.tools.dsecctl.completion import sandbox_ids
from dsec.tools.dsecctl.connect import connect
from dsec.tools.dsecctl.options import layer_option


@click.command()
@click.option(
    "-p",
    "--path",
    "paths",
    multiple=True,
    required=True,
    metavar="PATH",
    help="Take the changes under this path.",
)
@click.option("--exclude", multiple=True, metavar="PATTERN", help="Leave these changes out.")
@click.option("--reveal", multiple=True, metavar="PATH", help="A hidden path that it may read.")
@layer_option
@click.option("--timeout", type=float, help="Kill the command after this many seconds.")
@output.json_option
@click.argument("id", shell_complete=sandbox_ids)
@click.argument("command")
def verify(id: str, command: str, as_json: bool, **options: Any) -> None:
    """Run shell text in a fresh sandbox that has some of another's changes, and exit as it does.

    \b
    Example:
      dsecctl verify -p /task/src --layer hidden-tests 3fa9 'python3 -m pytest /task/tests'
    """
    with connect() as client:
        verdict = client.attach(id).verify(command, **options)
    output.exit_with(verdict, as_json)


@click.command()
@output.json_option
@click.argument("id", shell_complete=sandbox_ids)
def events(id: str, as_json: bool) -> None:
    """Show what a sandbox has tried and been refused, and the limits that it has hit.

    \b
    Example:
      dsecctl events 3fa9
    """
    with connect() as client:
        found = client.attach(id).events()
    if as_json:
        output.print_json(found)
        return
    rows = [[output.age(each.first_at), each.kind, str(each.count), each.subject] for each in found]
    output.print_table(["FIRST", "KIND", "COUNT", "SUBJECT"], rows)
