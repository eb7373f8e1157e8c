"""The `doctor` subcommand."""

import sys
from pathlib import Path

import click

from dsec.tools.dsecctl import output
from libdsec import Unsupported

_MARKS = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": None}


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
            mark = click.style(finding.status.ljust(8), fg=_MARKS[finding.status])
            click.echo(f"{mark} {finding.name}: {output.printable(finding.detail)}")
            if finding.remedy:
                click.echo(f"{'':8} -> {finding.remedy}")
    if as_json:
        output.print_json(findings)
    sys.exit(any(finding.status == "failed" for finding in findings))
