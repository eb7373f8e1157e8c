"""The subcommands on the node itself: `doctor` checks its host, and `drain` empties it."""

import sys
import time
from pathlib import Path

import click

from dsec.tools.dsecctl import output
from dsec.tools.dsecctl.connect import connect
from dsec.tools.dsecctl.options import seconds
from libdsec import Unsupported

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": None}


@click.command()
@click.option("--state-dir", type=click.Path(path_type=Path), help="Default: the configured one.")
@output.json_option
def doctor(state_dir: Path | None, as_json: bool) -> None:
    """Try each host feature that a node needs, and say how to mend what is missing.

    It exits with 1 if this host cannot run sandboxes.

    \b
    Example:
      sudo dsecctl doctor
    """
    if sys.platform != "linux":
        raise Unsupported("a node runs only on Linux; this machine can be its client")
    from dsec.tools.dsecctl.host_checks import check_host

    findings = []
    for finding in check_host(state_dir):
        findings.append(finding)
        if not as_json:
            mark = click.style(finding.status.ljust(8), fg=_COLOURS[finding.status])
            click.echo(f"{mark} {finding.name}: {output.printable(finding.detail)}")
            if finding.remedy:
                click.echo(f"{'':8} -> {finding.remedy}")
    if as_json:
        output.print_json(findings)
    if any(finding.status == "failed" for finding in findings):
        sys.exit(1)


@click.command()
@click.option(
    "--timeout", type=click.FloatRange(0), callback=seconds, help="Wait at most this many seconds."
)
@click.option(
    "--stop", is_flag=True, help="Then stop those that are left; at once, with no timeout."
)
@click.option("--undo", is_flag=True, help="Accept new sandboxes again.")
def drain(timeout: float | None, stop: bool, undo: bool) -> None:
    """Have the node refuse new sandboxes, and wait until it has none.

    It goes on refusing, also after a restart, until --undo.

    \b
    Examples:
      dsecctl drain
      dsecctl drain --timeout 600 --stop
      dsecctl drain --undo
    """
    if undo and (stop or timeout is not None):
        raise click.UsageError("--undo takes no other option")
    if undo:
        with connect() as client:
            client.drain(False)
        click.echo("The node accepts new sandboxes.")
        return
    if timeout is None:
        timeout = 0 if stop else float("inf")
    deadline = time.monotonic() + timeout
    with connect() as client:
        client.drain(True)
        shown = None
        while left := client.node_info().sandboxes:
            if left != shown:
                click.echo(f"{left} left", err=True)
                shown = left
            if time.monotonic() < deadline:
                time.sleep(0.2)
            elif stop:
                client.drain(stop=True)
            else:
                output.complain(f"the node still has {left} sandboxes, and goes on draining")
                sys.exit(output.FAILURE)
    click.echo("The node is empty.")
