"""The `layer` subcommands, which build, list and remove the layers that stack over an image."""

import click

from dsec.tools.dsecctl import output
from dsec.tools.dsecctl.commands import images
from dsec.tools.dsecctl.connect import connect
from dsec.tools.dsecctl.output import json_option


@click.group()
def layer() -> None:
    """Build, list and remove layers, which `--layer` stacks over an image.

    \b
    Examples:
      dsecctl layer build ./repo workspace:v1 --at /workspace
      dsecctl run --layer workspace:v1 debian -- ls /workspace
    """


@layer.command()
@click.option("--at", default="/", show_default=True, metavar="PATH", help="Where its files go.")
@click.option("--owner", metavar="UID[:GID]", help="Default: root, or a tarball's own.")
@click.option("--mtime", type=int, metavar="SECONDS", help="One time for all files, such as 0.")
@json_option
@click.argument("source", type=click.Path())
@click.argument("name")
def build(
    source: str, name: str, at: str, owner: str | None, mtime: int | None, as_json: bool
) -> None:
    """Store the directory or tarball SOURCE as a layer.

    \b
    Examples:
      dsecctl layer build ./repo workspace:v1 --at /workspace --owner 1000
      dsecctl layer build tools.tar.gz toolkit:v2
    """
    with connect(or_embedded=True) as client, output.show_progress(name) as on_progress:
        stored = client.build_layer(
            source, name, at=at, owner=owner, mtime=mtime, on_progress=on_progress
        )
    images.print_stored(stored, as_json)


@layer.command()
@images.listing_options
def ls(
    pattern: str | None, limit: int | None, after: str | None, quiet: bool, as_json: bool
) -> None:
    """List layers by name. PATTERN selects names, as a shell's pattern selects files.

    \b
    Examples:
      dsecctl layer ls --json
      dsecctl layer ls 'tasks/*' --limit 20
    """
    with connect(or_embedded=True) as client:
        images.print_listing(client.list_layers, pattern, limit, after, quiet, as_json)


layer.add_command(images.rm)
