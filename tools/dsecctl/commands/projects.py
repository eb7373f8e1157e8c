"""The `project` subcommands, which manage a cluster's projects, quotas and tokens."""

import datetime
import math
from collections.abc import Callable
from typing import Any

import click

from dsec.tools.dsecctl import output
from dsec.tools.dsecctl.connect import connect
from libdsec import Project
from libdsec.projects import PERMISSIONS, QUOTAS

Command = Callable[..., None]


def _words(context: click.Context, option: click.Parameter, text: str | None) -> list[str] | None:
    return None if text is None else text.replace(",", " ").split()


def _amount(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    """Parse a quota. The word `none` gives infinity, and an option that is absent gives None."""
    if text is None:
        return None
    if text == "none":
        return math.inf
    try:
        return float(text)
    except ValueError:
        raise click.BadParameter("write a number, or none") from None


_permissions = click.option(
    "--permissions", metavar="LIST", callback=_words, help=f"Of {', '.join(PERMISSIONS)}."
)


def _settings(command: Command) -> Command:
    """Add the arguments that `create` and `update` share: a name, permissions and each quota."""
    for name in reversed(QUOTAS):
        option = click.option(f"--{name.replace('_', '-')}", metavar="N", callback=_amount)
        command = option(command)
    command = output.json_option(command)
    command = _permissions(command)
    return click.argument("name")(command)


def _show(projects: list[Project], as_json: bool) -> None:
    def usage(project: Project, kind: str) -> str:
        used = f"{project.used[kind]:.0f}"
        quota = project.quotas.get(kind)
        return used if quota is None else f"{used}/{quota:.10g}"

    def row(project: Project) -> list[str]:
        usages = [usage(project, kind) for kind in QUOTAS]
        return [project.name, *usages, ",".join(project.permissions)]

    if as_json:
        output.print_json(projects)
    else:
        headings = [each.upper() for each in ("project", *QUOTAS, "permissions")]
        output.print_table(headings, map(row, projects))


@click.group()
def project() -> None:
    """Manage a cluster's projects and tokens. A holder can hand on only what it has.

    \b
    Examples:
      dsecctl project create --sandboxes 5000 team
      export DSEC_TOKEN=$(dsecctl project token team)
    """


@project.command()
@_settings
def create(name: str, permissions: list[str] | None, as_json: bool, **quotas: Any) -> None:
    """Make a project below your own.

    \b
    Example:
      dsecctl project create --sandboxes 100 --permissions run,fncall team/agent
    """
    given = {kind: amount for kind, amount in quotas.items() if amount not in (None, math.inf)}
    with connect() as client:
        _show([client.create_project(name, permissions=permissions, quotas=given)], as_json)


@project.command()
@_settings
def update(name: str, permissions: list[str] | None, as_json: bool, **quotas: Any) -> None:
    """Change a project's permissions or quotas. `none` lifts a quota.

    \b
    Example:
      dsecctl project update --sandboxes 8000 --memory-mb none team
    """
    given = {
        kind: None if amount == math.inf else amount
        for kind, amount in quotas.items()
        if amount is not None
    }
    with connect() as client:
        _show([client.update_project(name, permissions=permissions, quotas=given)], as_json)


@project.command("ls")
@output.json_option
def list_projects(as_json: bool) -> None:
    """List your project and those below it, with what they use.

    \b
    Example:
      dsecctl project ls
    """
    with connect() as client:
        _show(client.list_projects(), as_json)


@project.command("rm")
@click.argument("name")
def remove(name: str) -> None:
    """Remove a project that has no sandboxes, and its tokens.

    \b
    Example:
      dsecctl project rm team/agent
    """
    with connect() as client:
        client.remove_project(name)


@project.command()
@_permissions
@click.option("--ttl", type=float, metavar="SECONDS", help="Default: 30 days.")
@click.option("--note", default="", help="Whom or what it is for.")
@output.json_option
@click.argument("name")
def token(name: str, as_json: bool, **options: Any) -> None:
    """Make a token for a project, and print it. It is not shown again.

    \b
    Example:
      dsecctl project token --ttl 86400 --note "nightly run" team
    """
    with connect() as client:
        made = client.issue_token(name, **options)
    if as_json:
        output.print_json(made)
    else:
        click.echo(made.secret)


@project.command()
@output.json_option
def tokens(as_json: bool) -> None:
    """List the tokens that you may revoke.

    \b
    Example:
      dsecctl project tokens
    """
    with connect() as client:
        found = client.list_tokens()
    if as_json:
        output.print_json(found)
        return
    rows = []
    for each in found:
        expiry = datetime.datetime.fromtimestamp(each.expires_at, datetime.UTC)
        permissions = ",".join(each.permissions)
        rows.append([each.id, each.project, f"{expiry:%Y-%m-%dT%H:%MZ}", permissions, each.note])
    output.print_table(["ID", "PROJECT", "EXPIRES", "PERMISSIONS", "NOTE"], rows)


@project.command()
@click.argument("id")
def revoke(id: str) -> None:
    """End a token, and those that were made with it.

    \b
    Example:
      dsecctl project revoke 3f2a9c0d41b7e655
    """
    with connect() as client:
        client.revoke_token(id)
