"""The `diff` subcommand, which shows what a sandbox has changed since its image."""

import sys

import click

from dsec.tools.dsecctl import output
from dsec.tools.dsecctl.completion import sandbox_ids
from dsec.tools.dsecctl.connect import connect


@click.command()
@click.option("-p", "--patch", is_flag=True, help="Show the changes as `git diff` does.")
@output.json_option
@click.argument("id", shell_complete=sandbox_ids)
@click.argument("paths", nargs=-1)
def diff(id: str, paths: list[str], patch: bool, as_json: bool) -> None:
    """List the paths that a sandbox has added (A), changed (C) or deleted (D).

    After its end, this needs --keep-disk to have been given.

    \b
    Examples:
      dsecctl diff 3fa9
      dsecctl diff --patch 3fa9 /task/src
    """
    with connect() as client:
        changes = client.attach(id).diff(paths, patch=patch)
    if as_json:
        output.print_json(changes)
    elif patch:
        text = "".join(each.patch or "" for each in changes)
        if sys.stdout.isatty():
            text = "\n".join(output.printable(line.expandtabs()) for line in text.split("\n"))
        sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
    else:
        for each in changes:
            click.echo(f"{each.kind[0].upper()} {output.printable(each.path)}")
