"""The subcommand `ps`. Scripts call it often, so it imports only the part of the SDK that lists."""

import contextlib
import datetime
import re
import time
from collections.abc import Sequence
from typing import Any

import click

from dsec.tools.dsecctl import output
from dsec.tools.dsecctl.output import json_option
from dsec.tools.dsecctl.pairs import pairs_option
from libdsec._base_client import BaseClient
from libdsec._blocking_transport import BlockingTransport, run
from libdsec.errors import Unauthorized, Unsupported
from libdsec.protocol import operations
from libdsec.results import SandboxInfo
from libdsec.summaries import OUTCOMES

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def _moment(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    """Turn an age such as 2h, or a date and time in ISO's format, into a Unix time."""
    if text is None:
        return None
    if age := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhd])", text):
        return time.time() - float(age[1]) * _UNIT_SECONDS[age[2]]
    try:
        return datetime.datetime.fromisoformat(text).timestamp()
    except ValueError:
        raise click.BadParameter(
            "give an age such as 2h, or a time such as 2030-01-31T09:00"
        ) from None


async def _list(
    filters: dict[str, Any], categories: Sequence[str], *, with_outcomes: bool
) -> tuple[list[SandboxInfo], dict[str, str]]:
    """Return the sandboxes, and the outcome of each that is in all the categories."""
    address = click.get_current_context().find_root().obj
    async with BaseClient(address, transport=BlockingTransport()) as client:
        infos = await client.list(**filters)
        rows = []
        # A plain listing is also for older nodes, and for tokens that may not see outcomes.
        passed_over = () if categories else (Unauthorized, Unsupported)
        if with_outcomes:
            with contextlib.suppress(*passed_over):
                arguments = {"job": filters["job"], "categories": categories}
                rows = await client._requester.rows(operations.SUMMARIES, arguments)
    return infos, {x["id"]: "suspect" if x["is_suspect"] else x["outcome"] for x in rows}


@click.command()
@click.option("-a", "--all", "include_ended", is_flag=True, help="Include ended sandboxes.")
@click.option("--graders", is_flag=True, help="Include graders.")
@click.option("-q", "--quiet", is_flag=True, help="Print only ids.")
@click.option("--job", help="Only this job's.")
@pairs_option("-l", "--label", "labels", help="Only those with this label.")
@click.option("--outcome", type=click.Choice([*OUTCOMES, "suspect"]), help="Only those with it.")
@click.option("--event", "events", multiple=True, metavar="KIND", help="Only those that had it.")
@click.option("--fault", type=click.Choice(["agent", "caller", "platform"]), help="Whose it was.")
@click.option("--since", metavar="TIME", callback=_moment, help="Made after this, such as 2h ago.")
@click.option("--until", metavar="TIME", callback=_moment, help="Made before this.")
@json_option
def ps(
    graders: bool,
    quiet: bool,
    outcome: str | None,
    events: Sequence[str],
    fault: str | None,
    since: float | None,
    until: float | None,
    as_json: bool,
    **filters: Any,
) -> None:
    """List sandboxes. --outcome, --event and --fault include those that have ended.

    \b
    Examples:
      dsecctl stop $(dsecctl ps -q --job eval)
      dsecctl ps --job eval --outcome failed --event limit:memory --since 2h
    """
    categories = [f"event:{each}" for each in events]
    if outcome:
        categories.append(outcome if outcome == "suspect" else f"outcome:{outcome}")
    if fault:
        categories.append(f"fault:{fault}")
    shows_outcomes = filters["include_ended"] = filters["include_ended"] or bool(categories)
    infos, outcomes = run(_list(filters, categories, with_outcomes=shows_outcomes))

    def is_wanted(info: SandboxInfo) -> bool:
        return (
            (graders or not info.graded)
            and (not categories or (info.graded or info.id) in outcomes)
            and (since is None or info.created_at >= since)
            and (until is None or info.created_at <= until)
        )

    def row(info: SandboxInfo) -> list[str]:
        state = f"ended ({info.reason})" if info.reason else info.state
        cells = [info.id[:12], info.container_image, output.age(info.created_at), state]
        if shows_outcomes:
            cells.append("grader" if info.graded else outcomes.get(info.id, "-"))
        return [*cells, info.job or ""]

    infos = sorted(filter(is_wanted, infos), key=lambda info: outcomes.get(info.id) != "suspect")
    if as_json:
        output.print_json(infos)
    elif quiet:
        for info in infos:
            click.echo(info.id)
    else:
        headings = ["ID", "IMAGE", "CREATED", "STATE", *(["OUTCOME"] if shows_outcomes else [])]
        output.print_table([*headings, "JOB"], map(row, infos))
