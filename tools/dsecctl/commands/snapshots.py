"""The subcommands that copy a sandbox: `fork` to new sandboxes, and `pack-diff` to an image."""

import click

from dsec.tools.dsecctl import output
from dsec.tools.dsecctl.completion import sandbox_ids
from dsec.tools.dsecctl.connect import connect


@click.command()
@click.option("-n", "--count", default=1, show_default=True, help="How many.")
@click.option("--processes", is_flag=True, help="Copy a VM's running processes too.")
@output.json_option
@click.argument("id", shell_complete=sandbox_ids)
def fork(id: str, count: int, processes: bool, as_json: bool) -> None:
    """Start sandboxes from what one has on its disk now, and print their ids.

    \b
    Example:
      dsecctl fork -n 16 3fa9
    """
    with connect() as client:
        forks = client.attach(id).fork(count, processes=processes)
        if as_json:
            output.print_json([each.info() for each in forks])
        else:
            click.echo("\n".join(each.id for each in forks))


@click.command("pack-diff")
@click.option("--exclude", multiple=True, metavar="PATTERN", help="Leave these changes out too.")
@click.option(
    "--keep",
    multiple=True,
    metavar="PATTERN",
    help="Keep these, though by default they are dropped.",
)
@output.json_option
@click.argument("id", shell_complete=sandbox_ids)
@click.argument("name")
def pack_diff(id: str, name: str, exclude: list[str], keep: list[str], as_json: bool) -> None:
    """Store a sandbox's disk as an image, less temporary files, histories and credentials.

    It prints the digest, and on standard error what it has dropped.

    \b
    Example:
      dsecctl pack-diff --exclude /solution --exclude '*.pyc' 3fa9 task-17
    """
    with connect() as client, output.show_progress(name) as on_progress:
        sandbox = client.attach(id)
        snapshot = sandbox.pack_diff(name, exclude=exclude, keep=keep, on_progress=on_progress)
    if as_json:
        output.print_json(snapshot)
        return
    for path, why in snapshot.dropped.items():
        click.echo(f"dropped {output.printable(path)} ({why})", err=True)
    if more := snapshot.dropped_count - len(snapshot.dropped):
        click.echo(f"dropped {more} more", err=True)
    click.echo(snapshot.digest)
