"""The subcommands `install` and `uninstall`, which make a node a service of its host."""

import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from libdsec import InvalidArgument, Unsupported

if TYPE_CHECKING:
    from dsec.tools.dsecctl.installation import Step

_yes = click.option("--yes", "-y", is_flag=True, help="Do not ask before going ahead.")
_dry_run = click.option("--dry-run", is_flag=True, help="Only show what would be done.")


def _check_platform() -> None:
    if sys.platform != "linux":
        raise Unsupported("a node runs only on Linux; this machine can be its client")


def _carry_out(planned: Iterable["Step"], *, yes: bool, dry_run: bool) -> None:
    steps = list(planned)
    click.echo("This will:")
    for step in steps:
        click.echo(f"  {step.description}")
    if dry_run:
        return
    if not yes:
        if not sys.stdin.isatty():
            raise InvalidArgument("there is no terminal to ask on; give --yes to go ahead")
        if not click.confirm("Go ahead?"):
            raise InvalidArgument("nothing was changed")
    os.umask(0o022)
    for step in steps:
        step.do()
    click.echo("Done.")


@click.command()
@_yes
@_dry_run
@click.option("--no-start", is_flag=True, help="Leave the daemon's start to the next boot.")
def install(yes: bool, dry_run: bool, no_start: bool) -> None:
    """Install this host's node as a systemd service, after showing what that takes.

    Run it again after an upgrade. It restarts the daemon, and the sandboxes run on.

    \b
    Example:
      sudo /opt/dsec/bin/dsecctl install
    """
    _check_platform()
    from dsec.tools.dsecctl.installation import steps_to_install

    _carry_out(steps_to_install(starts=not no_start), yes=yes, dry_run=dry_run)


@click.command()
@_yes
@_dry_run
def uninstall(yes: bool, dry_run: bool) -> None:
    """End all sandboxes, and undo `install`. Images, logs and your own settings stay.

    \b
    Example:
      sudo dsecctl uninstall
    """
    _check_platform()
    from dsec.tools.dsecctl.installation import steps_to_uninstall

    _carry_out(steps_to_uninstall(), yes=yes, dry_run=dry_run)
