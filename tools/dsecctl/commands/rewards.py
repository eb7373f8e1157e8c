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
@click.option(
    "--require",
    "required_tests",
    multiple=True,
    metavar="TEST",
    callback=lambda context, option, names: names or None,
    help="Fail unless the report has this test as passed.",
)
@click.option("--junit-report", metavar="PATH", help="Where the command writes its report.")
@click.option(
    "--keep-hook",
    "keep_hooks",
    multiple=True,
    metavar="PATTERN",
    help="Take the changes to these test hooks, even with --require.",
)
@click.option(
    "--starting-file",
    "starting_files",
    multiple=True,
    type=(click.File("rb"), str),
    metavar="FILE PATH",
    callback=lambda context, option, pairs: {path: file for file, path in pairs},
    help="A test hook that you wrote yourself, and its own path in the sandbox. Only what "
    "differs from FILE counts as the agent's change.",
)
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
    for path in verdict.changed_hooks:
        fate = "is left out" if path in verdict.left_out_hooks else "is in the grader"
        output.complain(f"the change to the test hook {path} {fate}")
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
